"""This module fetches a job's table of results, names its columns, and sorts it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from hirsel.client.jobs import path_of
from hirsel.client.line import Line, is_unknown_route
from hirsel.model.errors import BadRequest, NotFound, did_you_mean
from hirsel.model.text import quoted

Row = dict[str, Any]
_BEFORE, _AFTER = ("id", "state"), ("run_seconds", "peak_ram_bytes", "peak_gpu_memory_bytes")
SHORT_NAMES = dict(zip(_AFTER, ("time", "peak_ram", "peak_gpu"), strict=True))
"""The text table has these headings, by which it may be sorted too."""


class Column(NamedTuple):
    """One column of the table. `group` is `parameters` or `values`, or else the column is Hirsel's own."""

    heading: str
    group: str | None
    key: str

    def cells(self, rows: Sequence[Row]) -> list[Any]:
        group, key = self.group, self.key
        return [row[group].get(key) for row in rows] if group else [row[key] for row in rows]


def fetch_results(line: Line, id: str, sort: str | None = None, descending: bool = False) -> list[Row]:
    """Return a row for each task, in the order of their indices or of the column `sort`."""
    rows: list[Row] = []
    page: Row = {"next": None}
    while not rows or page["next"] is not None:
        try:
            page = line.request("GET", path_of(id) + "/results", {"after": page["next"]})
        except NotFound as error:
            if is_unknown_route(error):
                raise BadRequest("the pool's controller is of an earlier release, with no results") from None
            raise
        rows += page["results"]
        if not page["results"]:
            break
    return sorted_rows(rows, sort, descending)


def columns_of(rows: Sequence[Row]) -> list[Column]:
    """List the columns. One whose name is already taken is headed as in `values.lr`."""
    columns = [Column(name, None, name) for name in _BEFORE]
    taken = {*_BEFORE, *_AFTER, "index"}
    for group in ("parameters", "values"):
        for key in dict.fromkeys(chain.from_iterable(row[group] for row in rows)):
            heading = key
            while heading in taken:
                heading = f"{group}.{heading}"
            taken.add(heading)
            columns.append(Column(heading, group, key))
    return columns + [Column(name, None, name) for name in _AFTER]


def sorted_rows(rows: list[Row], sort: str | None, descending: bool) -> list[Row]:
    """Sort numbers as numbers, then text, with the rows that have no value or NaN last either way."""
    if sort is None:
        return rows[::-1] if descending else rows
    columns = columns_of(rows)
    names = {SHORT_NAMES[column.key]: column for column in columns[-len(_AFTER) :]}
    names |= {"index": columns[0]} | {column.heading: column for column in columns}
    names = {name.casefold(): column for name, column in names.items()} | names
    names = {f"{column.group}.{column.key}": column for column in columns if column.group} | names
    if sort not in names and sort.startswith("-"):
        sort, descending = sort[1:], not descending
    if (column := names.get(sort) or names.get(sort.casefold())) is None:
        choices = did_you_mean(sort, [column.heading for column in columns])
        raise BadRequest(f"--sort {quoted(sort)} is no parameter, and no task has reported it{choices}")
    if column == columns[0]:
        return rows[::-1] if descending else rows
    numbers, texts, unknown = list[tuple[float, Row]](), list[tuple[str, Row]](), list[Row]()
    for cell, row in zip(column.cells(rows), rows, strict=True):
        try:
            number = math.nan if cell in (None, "") else float(cell) if isinstance(cell, str) else cell
        except ValueError:
            texts.append((cell.casefold(), row))
        else:
            unknown.append(row) if math.isnan(number) else numbers.append((number, row))
    numbers.sort(key=lambda pair: pair[0], reverse=descending)
    texts.sort(key=lambda pair: pair[0], reverse=descending)
    return [row for _, row in numbers] + [row for _, row in texts] + unknown
