"""This module reads CSV files as spreadsheets save them, and names the row that is wrong."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from hirsel.config.files import read_text
from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_ROWS, MAX_ROWS_BYTES
from hirsel.model.text import counted, quoted

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20
"""A title or notes may come before the header, if it is among this many first rows."""
_WORKBOOKS = (".xlsx", ".xlsm", ".ods", ".numbers")


def records(path: str, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, without the spaces around them, after the line on which the row begins."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if cells:
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadRequest(f"{path}, row {line}: {error}; is a quote left open?") from None


def read_table(path: str, wanted: Collection[str]) -> list[list[str]]:
    """Return the header and the rows for `--each-row`. The names in `wanted` tell the header from a title."""
    if path.lower().endswith(_WORKBOOKS):
        raise BadRequest(f"{path} is a workbook; save its sheet as CSV UTF-8")
    text = read_text(path, MAX_ROWS_BYTES)
    if stray := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise BadRequest(f"{path}, row {line}: it is not UTF-8; save the file as CSV UTF-8")
    delimiter, header_line, header = _find_header(path, text, {_folded(name) for name in wanted})
    named = [at for at, name in enumerate(header) if name]
    table = [[" ".join(header[at].split()) for at in named]]  # a heading may be wrapped within its cell
    for name, times in Counter(table[0]).items():
        if times > 1:
            raise BadRequest(f"{path}, row {header_line}: there are two columns called {quoted(name)}")
    # A first column with no name is let pass, since pandas and R save their rows' numbers there.
    unnamed = [at for at in range(1, named[-1]) if not header[at]]
    for line, cells in records(path, text, delimiter, strict=True):
        if line <= header_line or not any(cells):
            continue
        if len(cells) <= named[-1] or any(cells[named[-1] + 1 :]):
            counts = f"{counted(len(cells), 'value')}, but the header has {named[-1] + 1}"
            hint = f"; a value that holds {quoted(delimiter)} needs double quotes" * (
                len(cells) > len(header)
            )
            raise BadRequest(f"{path}, row {line}: it has {counts}{hint}")
        if stray_cell := next((cells[at] for at in unnamed if cells[at]), None):
            raise BadRequest(f"{path}, row {line}: {quoted(stray_cell)} is in a column that has no name")
        if (row := [cells[at] for at in named]) == table[0]:
            raise BadRequest(f"{path}, row {line}: it repeats the header; delete it")
        if len(table) > MAX_ROWS:
            raise BadRequest(f"{path} has more than the limit of {MAX_ROWS:,} rows")
        table.append(row)
    if len(table) == 1:
        raise BadRequest(f"{path} has no rows under its header")
    return table


def _find_header(path: str, text: str, wanted: set[str]) -> tuple[str, int, list[str]]:
    """Choose the row that has the most wanted names, or else the first, as it splits into the most cells."""
    declared = re.match(rf'"?sep=([{DELIMITERS}])"?\n', text, re.IGNORECASE)  # as Excel reads it
    candidates = [
        (delimiter, line, cells)
        for delimiter in (declared[1] if declared else DELIMITERS)
        for line, cells in islice(records(path, text, delimiter, strict=False), HEADER_WITHIN)
        if line > bool(declared) and any(cell.strip(DELIMITERS + '" ') for cell in cells)
    ]
    if not candidates:
        raise BadRequest(f"{path} has no header; its first row must name the columns")
    return max(
        candidates, key=lambda row: (len(wanted.intersection(map(_folded, row[2]))), -row[1], len(row[2]))
    )


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())
