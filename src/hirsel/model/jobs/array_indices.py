"""Sets of array indices are kept as runs, so that a million tasks cost what one does."""

from __future__ import annotations

import bisect
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_ARRAY_LENGTH, MAX_ARRAY_RANGES
from hirsel.model.text import quoted

Runs = list[tuple[int, int, int]]
"""`(start, stop, step)` as for `range`: none empty, in order, and none within another's span."""


def parse_array(value: object) -> tuple[Runs, int | None]:
    """Return the indices in `0-99`, `1,4,7-9` or `0-99:2`, and the limit after a `%`."""
    named = f"--array {quoted(value)}"
    # A space between two digits stays, to be refused: `1 2 3` is not task 123.
    listed, percent, at_once = re.sub(r" ?([-,:%]) ?", r"\1", " ".join(str(value).split())).partition("%")
    if percent and not re.fullmatch(r"0*[1-9][0-9]{0,8}", at_once):
        raise BadRequest(f"{named} needs a number above 0 after the %, as in 0-99%4")
    runs: Runs = []
    for part in listed.split(","):
        match = re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15})(?::0*([1-9][0-9]{0,14}))?)?", part)
        if not match:
            raise BadRequest(f"{named} is not a list of indices; write it like 0-99, 1,4,7-9 or 0-99:2%4")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise BadRequest(f"{named} runs backwards; did you mean {last}-{first}?")
        runs.append((first, last + 1, int(match[3] or 1)))
    if count(runs) > MAX_ARRAY_LENGTH:
        raise BadRequest(f"{named} has {count(runs):,} tasks; the limit is {MAX_ARRAY_LENGTH:,}")
    runs.sort()
    if any(runs[at][0] < runs[at - 1][1] for at in range(1, len(runs))):
        ordered = heapq.merge(*(range(*run) for run in runs))
        runs = _joined((index, index + 1, 1) for index, _ in itertools.groupby(ordered))
    else:
        runs = _joined(runs)
    if len(runs) > MAX_ARRAY_RANGES:
        raise BadRequest(
            f"{named} has {len(runs):,} separate ranges; the limit is {MAX_ARRAY_RANGES:,}\n"
            "Put the numbers in a file, and use --each-line."
        )
    return runs, int(at_once) if percent else None


def _joined(ordered: Iterable[tuple[int, int, int]]) -> Runs:
    """Make one run of those that continue each other, so that indices listed one by one cost no more."""
    runs: Runs = []
    for run in ordered:
        span = range(*run)
        start, stop, step = span[0], span[-1] + 1, span.step if len(span) > 1 else 1
        if runs and runs[-1][1] - 1 + runs[-1][2] == start and (len(span) == 1 or step == runs[-1][2]):
            runs[-1] = (runs[-1][0], stop, runs[-1][2])
        elif len(runs) > 1 and len(span) == 1 and _evenly_spaced(runs[-2], runs[-1], start):
            runs[-2:] = [(runs[-2][0], stop, start - runs[-1][0])]
        else:
            runs.append((start, stop, step))
    return runs


def _evenly_spaced(first: tuple[int, int, int], second: tuple[int, int, int], third: int) -> bool:
    return first[1] - first[0] == second[1] - second[0] == 1 and second[0] - first[0] == third - second[0]


def runs_of(ordered: Iterable[int]) -> Runs:
    runs: Runs = []
    for index in ordered:
        if runs and runs[-1][1] == index:
            runs[-1] = (runs[-1][0], index + 1, 1)
        else:
            runs.append((index, index + 1, 1))
    return runs


def count(runs: Runs) -> int:
    return sum(len(range(*run)) for run in runs)


def each(runs: Runs, after: int = -1) -> Iterator[int]:
    """Yield the indices above `after`, in order."""
    for at in range(max(0, _run_at(runs, after)), len(runs)):
        start, stop, step = runs[at]
        yield from range(start, stop, step)[max(0, (after - start) // step + 1) :]


def contains(runs: Runs, index: int) -> bool:
    at = _run_at(runs, index)
    return at >= 0 and index in range(*runs[at])


def remove(runs: Runs, index: int) -> None:
    """Take out an index that is there."""
    at = _run_at(runs, index)
    start, stop, step = runs[at]
    runs[at : at + 1] = [run for run in ((start, index, step), (index + step, stop, step)) if run[0] < run[1]]


def without_first(runs: Runs, taken: int) -> Runs:
    """Return what is left once that many of the lowest indices are taken out."""
    for at, run in enumerate(runs):
        if taken < len(span := range(*run)):
            return [(span[taken], span.stop, span.step), *runs[at + 1 :]]
        taken -= len(span)
    return []


def merge(runs: Runs, others: Runs) -> None:
    """Put back indices that were once split from the same set."""
    runs.extend(others)
    runs.sort()


def format_runs(runs: Runs) -> str:
    """Write runs as `parse_array` reads them."""
    parts = []
    for run in runs:
        span = range(*run)
        step = f":{span.step}" if span.step > 1 else ""
        parts.append(f"{span[0]}-{span[-1]}{step}" if len(span) > 1 else str(span[0]))
    return ",".join(parts)


def _run_at(runs: Runs, index: int) -> int:
    return bisect.bisect_right(runs, index, key=lambda run: run[0]) - 1
