"""This module turns a caller's `grid` and `each_row` into what the pool takes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_COMMAND_BYTES, MAX_ROWS
from hirsel.model.text import quoted

Text = Callable[[Any], str]


def grid_words(grid: Mapping[Any, Any], text: Text) -> list[str]:
    """Write `{"lr": [0.1, 0.01], "seed": range(5)}` as the words of `--grid`."""
    if not grid:
        raise BadRequest("grid has no parameter")
    words = []
    for name, values in grid.items():
        if "=" in text(name):
            raise BadRequest(f"the name of a grid's parameter cannot hold =, as {quoted(name)} does")
        if isinstance(values, range) and values and values.step > 0:
            listed = f"{values[0]}-{values[-1]}:{values.step}"
        elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
            listed = text(values)
        elif literals := [_cell(x, text).replace('"', '""') for x in islice(values, MAX_COMMAND_BYTES)]:
            listed = ",".join(f'"{literal}"' for literal in literals)
        else:
            raise BadRequest(f"the grid has no values for {quoted(name)}")
        words.append(f"{text(name)}={listed}")
    return words


def table_of(each_row: object, words: Sequence[str], text: Text) -> list[list[str]]:
    """Return the header and the rows of a CSV file or of a list of dicts. `words` hold the placeholders."""
    if isinstance(each_row, str | bytes | os.PathLike):
        from hirsel.config.csv_files import read_table

        wanted = {name for word in words for name in re.findall(r"\{([^{}]+)\}", word)}
        return read_table(os.fsdecode(each_row), wanted)
    rows = list(islice(each_row, MAX_ROWS + 1)) if isinstance(each_row, Iterable) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise BadRequest("each_row must be the path of a CSV file, or a list of dicts with one for each task")
    if len(rows) > MAX_ROWS:
        raise BadRequest(f"each_row has more than the limit of {MAX_ROWS:,} rows")
    names = list(rows[0])
    for at, row in enumerate(rows):
        if odd := row.keys() ^ rows[0].keys():
            raise BadRequest(f"only one of each_row[0] and each_row[{at}] has {quoted(min(map(str, odd)))}")
    return [list(map(text, names)), *([_cell(row[name], text) for name in names] for row in rows)]


def _cell(value: object, text: Text) -> str:
    """Write a value. `format` gives a tensor's number, where `str` would give `tensor(0.5000)`."""
    return text(format(value) if hasattr(value, "__float__") else value)
