"""A table holds the pool's compact listing, column by column, which is what keeps a long queue quick."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress
from typing import Any

from hirsel.client.line import Line
from hirsel.client.location import NotRunning
from hirsel.model.errors import NotFound
from hirsel.model.jobs import array_indices
from hirsel.slurm_commands.connection import connect
from hirsel.slurm_commands.connection import line as unconnected_line
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.reports import values

Value = str | Callable[..., Any]
"""A value is a function like those of `values.py`, or the name of one of those or of a column."""
_LOCAL = ("now", "step")
"""These columns are not the pool's. `step` is set in the rows that `steps.py` adds."""


def _function_of(value: Value) -> Callable[..., Any] | None:
    if not isinstance(value, str):
        return value
    function = getattr(values, value, None)
    return function if getattr(function, "__module__", None) == values.__name__ else None


def _inputs(function: Callable[..., Any]) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def columns_for(wanted: Iterable[Value]) -> set[str]:
    """Return the columns from which these values are worked out."""
    found: set[str] = set()
    for value in wanted:
        function = _function_of(value)
        found |= columns_for(_inputs(function)) if function else {str(value)}
    return found


class Table:
    """A table has rows of jobs, and works out each value for all of them when it is first asked for."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self.columns = columns
        self._values: dict[Value, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.columns["job"])

    def __getitem__(self, value: Value) -> list[Any]:
        if (function := _function_of(value)) is None:
            return self.columns[str(value)]
        if value not in self._values:
            inputs = [self[name] for name in _inputs(function)]
            if not inputs or (len(self) and all(each.count(each[0]) == len(each) for each in inputs)):
                self._values[value] = [function(*(each[0] for each in inputs))] * len(self)
            else:
                self._values[value] = list(map(function, *inputs))
        return self._values[value]

    def rows_at(self, positions: Sequence[int]) -> Table:
        return Table({name: [each[at] for at in positions] for name, each in self.columns.items()})

    def where(self, value: Value, among: Collection[object] = (True,)) -> Table:
        kept = [each in among for each in self[value]]
        return self if all(kept) else self.rows_at(list(compress(range(len(self)), kept)))

    def order(self, *keys: tuple[Value, bool]) -> list[int]:
        """Return the rows' positions by these keys, each with whether it descends. Ties go by id."""
        positions = list(range(len(self)))
        for value, descending in reversed([*keys, ("job", False), ("index", False)]):
            column = self[value]
            if column and column.count(column[0]) < len(column):
                sortable = [(each is None, each or 0) for each in column] if None in column else column
                positions.sort(key=sortable.__getitem__, reverse=descending)
        return positions

    def unfolded(self) -> Table:
        """Give each of the elements of an array a row of its own."""
        rows = [
            (at, each)
            for at, (index, indices) in enumerate(zip(self["index"], self["indices"], strict=True))
            for each in (array_indices.each(array_indices.parse_array(indices)[0]) if indices else [index])
        ]
        table = self.rows_at([at for at, _ in rows])
        return Table(table.columns | {"index": [index for _, index in rows], "indices": [None] * len(rows)})


def existing_pool() -> Line | None:
    """Return the pool, or `None` if it has no jobs because it has yet to be started for the first time."""
    try:
        return connect()
    except NotRunning:
        home = unconnected_line().location.home
        if home is None or os.path.exists(home.store):
            raise
        return None


def fetch(line: Line | None, wanted: Iterable[Value], **selection: Any) -> Table:
    """Ask the pool for what these values need. `selection` has the fields of `POST /v1/rows`."""
    names = columns_for([*wanted, "job", "index", "indices"]).difference(_LOCAL)
    asked = {name: name.replace("slurm_", "annotations.slurm.", 1) for name in names}
    columns: dict[str, list[Any]] = {name: [] for name in names}
    now, body = time.time(), selection | {"columns": list(asked.values())}
    while line:
        try:
            page = line.request("POST", "/v1/rows", body)
        except NotFound:
            raise SlurmError(
                "the pool's controller is of an earlier release; upgrade it, which ends no job"
            ) from None
        for name, column in columns.items():
            column += page["columns"][asked[name]]
        now, body["after"] = page["now"], page["next"]
        if page["next"] is None:
            break
    return Table(columns | {"now": [now] * len(columns["job"]), "step": [None] * len(columns["job"])})
