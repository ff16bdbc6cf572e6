"""This module reads and writes Slurm's lists of hosts, such as `gpu[01-03,07],login`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

MAX_HOSTS = 100_000
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*[^0-9]|)([0-9]{1,18})")


def expand(text: str) -> list[str]:
    """Return the names in a list, in its order. Commas or spaces part its entries."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise BadRequest(f"{quoted(text)} is not a list of hosts: its brackets do not match")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        pieces = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(piece, text) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        _check_count(len(names) + math.prod(map(len, choices)), text)
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str, whole: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise BadRequest(f"{quoted(whole)} is not a list of hosts: {quoted(part)} is not a range")
        _check_count(len(numbers) + len(span), whole)
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_count(count: int, whole: str) -> None:
    if count > MAX_HOSTS:
        raise BadRequest(f"{quoted(whole)} names more than {MAX_HOSTS:,} hosts, which is the limit")


def sort_key(name: str) -> tuple[str, int]:
    """Order names as Slurm does, with `gpu2` before `gpu10`."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, -1)


def compress(names: Iterable[str]) -> str:
    """Write names as a list. Their order is kept, since the first is where a batch script runs."""
    entries: list[str] = []
    split = [(name, _NUMBERED.fullmatch(name)) for name in names]
    for prefix, group in itertools.groupby(split, lambda each: each[1] and each[1][1]):
        members = list(group)
        if prefix is None or len(members) == 1:
            entries += (name for name, _ in members)
        else:
            entries.append(f"{prefix}[{_ranges(name[len(prefix) :] for name, _ in members)}]")
    return ",".join(entries)


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
