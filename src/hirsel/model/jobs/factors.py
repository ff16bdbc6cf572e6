"""This module lists the parameters of a sweep that might decide how much GPU memory a task needs."""

from __future__ import annotations

import re
from collections.abc import Callable

from hirsel.model.jobs import grids
from hirsel.model.jobs.spec import Factor, Sweep

MOST_FACTORS, MOST_VALUES, MOST_ROWS = 8, 32, 1000
_NO_BEARING = re.compile(r"(?i)(.*[-_.])?(seed|fold|lr|learning.?rate|weight.?decay|momentum)")


def factors_of(sweep: Sweep, tasks: int, row: Callable[[int], bytes]) -> tuple[Factor, ...]:
    """Return those with the fewest values. `row` gives a row of `--each-row` by its number."""
    stride, found = grids.combinations(sweep.axes), []
    if sweep.columns and (rows := tasks // stride) <= MOST_ROWS:
        columns = zip(*(row(at).split(b"\0") for at in range(rows)), strict=False)
        for name, cells in zip(sweep.columns, columns, strict=False):
            if len(values := list(dict.fromkeys(cells))) <= MOST_VALUES:
                found.append(Factor(name, stride, bytes(map(values.index, cells)), len(values)))
    for axis in sweep.axes:
        stride //= axis.size
        if axis.size <= MOST_VALUES:
            found.append(Factor(axis.name, stride, bytes(range(axis.size)), axis.size))
    useful = [each for each in found if 1 < each.values < tasks and not _NO_BEARING.fullmatch(each.name)]
    return tuple(sorted(useful, key=lambda each: each.values)[:MOST_FACTORS])
