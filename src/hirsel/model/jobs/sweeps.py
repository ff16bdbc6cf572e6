"""This module checks a submission's `--grid` and `--each-row`, and how its command uses their parameters."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs import grids
from hirsel.model.jobs.row_warnings import row_warnings
from hirsel.model.jobs.spec import PLACEHOLDER, Command, JobSpec, Sweep
from hirsel.model.text import first_of, quoted, readable
from hirsel.model.units import format_size

_MOST_COMPARED = 50
"""This many of a command's unknown placeholders are compared with the parameters' names."""
_LIKE_SEVERAL = re.compile(
    r"[-0-9.e]++(?<=[0-9])([ :;]+-?[0-9][-0-9.e]*+)+|\{?-?[0-9]+\.\.[0-9]+\}?|[0-9]*\.[0-9]+-[0-9.]+"
)
"""This is a list or a range as other tools write it."""


class ParsedSweep(NamedTuple):
    """This is a checked sweep, with its rows as they are stored: the cells of each, joined by NUL."""

    sweep: Sweep
    rows: list[bytes] | None
    tasks: int
    table: Sequence[Sequence[bytes]]
    """These are the header and the rows as they were given."""

    def check(self, command: Command, spec: JobSpec, pattern_fields: Sequence[str]) -> tuple[str, ...]:
        """Refuse a command that is ambiguous, and return the warnings for any other."""
        own = ["{index}", *["{hostfile}", "{ranks}"] * spec.launcher, *["{port}"] * (spec.port is not None)]
        _check_unambiguous(command, own, pattern_fields)
        used = _placeholders((*command.argv, *_patterns(command)))
        return (
            *_placeholder_warnings(command, own, spec.name),
            *_axis_warnings(self.sweep),
            *row_warnings(self.sweep.columns, self.table[1:], used),
        )


def parse_sweep(grid: Sequence[bytes], table: Sequence[Sequence[bytes]] | None) -> ParsedSweep:
    """Parse the words of `--grid`, and the rows of `--each-row`, of which the first names the columns."""
    if (size := sum(map(len, grid))) > limits.MAX_COMMAND_BYTES:
        raise BadRequest(
            f"--grid takes {format_size(size)}; the limit is {format_size(limits.MAX_COMMAND_BYTES)}\n"
            "Put the values in a file, and use --each-row."
        )
    header = table[0] if table else ()
    if (count := len(grid) + len(header)) > limits.MAX_PARAMETERS:
        raise BadRequest(f"the sweep has {count:,} parameters; the limit is {limits.MAX_PARAMETERS:,}")
    columns = tuple(grids.parse_name(name, "--each-row") for name in header)
    sweep = Sweep(columns, tuple(map(grids.parse_axis, grid)))
    for name, times in Counter(sweep.names).items():
        if times > 1:
            raise BadRequest(f"the parameter {quoted(name)} is given twice; give all its values at once")
    rows = None if table is None else _rows(table)
    if (tasks := grids.combinations(sweep.axes) * (len(rows) if rows else 1)) > limits.MAX_ARRAY_LENGTH:
        many = f"{tasks:,}" if tasks < 10**18 else "too many"
        raise BadRequest(f"--grid makes {many} tasks; the limit is {limits.MAX_ARRAY_LENGTH:,}")
    return ParsedSweep(sweep, rows, tasks, table or ())


def _rows(table: Sequence[Sequence[bytes]]) -> list[bytes]:
    if not 0 < len(table) - 1 <= limits.MAX_ROWS or not table[0]:
        raise BadRequest(f"--each-row needs a header, and 1 to {limits.MAX_ROWS:,} rows under it")
    for number, cells in enumerate(table, 1):
        if len(cells) != len(table[0]):
            raise BadRequest(
                f"row {number} of --each-row has {len(cells)} values, but the header has {len(table[0])}"
            )
        if (size := sum(map(len, cells))) > limits.MAX_LINE_BYTES:
            raise BadRequest(
                f"row {number} of --each-row has {size:,} bytes; the limit is {limits.MAX_LINE_BYTES:,}"
            )
    return [b"\0".join(cells) for cells in table[1:]]


def _check_unambiguous(command: Command, own: Sequence[str], pattern_fields: Sequence[str]) -> None:
    """Refuse a placeholder that names both a parameter and something of Hirsel's own."""
    assert command.sweep is not None
    for words, fields in ((command.argv, own), (_patterns(command), pattern_fields)):
        for name in _placeholders(words):
            if f"{{{name}}}" in fields and name in command.sweep.names:
                raise BadRequest(
                    f"{{{name}}} could be the parameter or Hirsel's own {name}; rename the parameter"
                )


def _placeholder_warnings(command: Command, own: Sequence[str], job_name: str) -> list[str]:
    """Say where the sweep is likely not what its submitter meant."""
    assert command.sweep is not None
    sweep, used = command.sweep, _placeholders((*command.argv, *_patterns(command)))
    names, warnings, meant = sweep.names, [], set(used)
    unknown = (name for name in _placeholders(command.argv) if name not in names and f"{{{name}}}" not in own)
    for name in islice(unknown, _MOST_COMPARED):
        if near := _near_miss(name, names):
            meant.add(near)
            warnings.append(f"{{{name}}} names no parameter, and is left as it is; did you mean {{{near}}}?")
    unused = [axis.name for axis in sweep.axes if axis.name not in meant]
    unused += sweep.columns if meant.isdisjoint(sweep.columns) else ()
    if unused:
        shells = [name for name in unused if any(b"${%s}" % name.encode() in word for word in command.argv)]
        warnings.append(
            f"no argument has {first_of([f'{{{name}}}' for name in unused])}, so no task is given that"
            + (f"; ${{{shells[0]}}} belongs to the shell, and is left alone" if shells else "")
        )
    elsewhere = _placeholders((*command.env.values(), command.cwd, command.checkpoint_dir or b""))
    if stray := next((name for name in names if name in elsewhere or f"{{{name}}}" in job_name), None):
        warnings.append(
            f"{{{stray}}} is replaced only in the command, --output and --error; "
            f"for a variable, begin the command with `env NAME={{{stray}}}`"
        )
    return warnings


def _axis_warnings(sweep: Sweep) -> Iterator[str]:
    for axis in sweep.axes:
        if axis.size == 1 and _LIKE_SEVERAL.fullmatch(value := grids.describe(axis)):
            yield (
                f"--grid gives {axis.name} the one value {quoted(value)}; "
                "for several, write a list such as 0.1,0.2 or a range of whole numbers such as 0-4"
            )


def _patterns(command: Command) -> list[bytes]:
    return [pattern for pattern in (command.output, command.error) if pattern]


def _placeholders(words: Sequence[bytes]) -> dict[str, None]:
    return dict.fromkeys(readable(found[1:-1]) for word in words for found in PLACEHOLDER.findall(word))


def _near_miss(placeholder: str, names: Sequence[str]) -> str | None:
    """Find the name that differs only in case, punctuation, a format such as `:.3f`, or a letter or two."""
    by_letters = {_letters(name): name for name in names}
    letters = _letters(placeholder.partition(":")[0])
    if not 0 < len(letters) <= limits.MAX_RESULT_NAME:
        return None
    near = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.75)
    near += (each for each in by_letters if len(each) == len(letters) and sorted(each) == sorted(letters))
    return by_letters[near[0]] if near else None


def _letters(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())
