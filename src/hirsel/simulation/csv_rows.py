"""This module reads a CSV file as people save it, and names the row and column of a bad value."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from hirsel.config.csv_files import DELIMITERS, HEADER_WITHIN, records
from hirsel.config.files import read_text
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted
from hirsel.model.units import MIB

MAX_FILE_BYTES = 256 * MIB
_NUMBER = re.compile(r"\+?[0-9]{1,20}(\.[0-9]{1,20})?([eE]\+?[0-9]{1,2})?")
_MAYBE_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_TOTALS = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(slots=True)
class Row:
    """A row holds the cells of one line, and parses them with errors that say where they are."""

    path: str
    line: int
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def name(self, column: str) -> str:
        if not self.text(column):
            raise self.error(column, "it is empty")
        if _TOTALS.fullmatch(self.text(column)):
            raise self.error(column, "this looks like a row of totals; delete it, or give it another name")
        return self.text(column)

    def whole(self, column: str, most: int) -> int:
        text = self.name(column)
        if _MAYBE_THOUSANDS.fullmatch(text):
            raise self.error(column, f"{quoted(text)} can be read in two ways; write it with digits only")
        number = self._number(column, most)
        if number != int(number):
            raise self.error(column, f"{quoted(text)} is not a whole number")
        return int(number)

    def seconds(self, column: str, most: int) -> float:
        return float(self._number(column, most))

    def error(self, column: str, problem: str) -> BadRequest:
        return BadRequest(f"{self.path}, row {self.line}, column {column}: {problem}")

    def _number(self, column: str, most: int) -> Decimal:
        text = self.name(column)
        if not _NUMBER.fullmatch(text):
            raise self.error(
                column, f"{quoted(text)} is not a number of 0 or more; write it with no unit or separator"
            )
        if (number := Decimal(text)) > most:
            raise self.error(column, f"{quoted(text)} is above the limit of {most:,}")
        return number


def read_rows(path: str, required: Sequence[str], optional: Sequence[str], most: int) -> Iterator[Row]:
    """Yield the rows under the header. They are numbered as an editor does, and blank ones are left out."""
    text = read_text(path, MAX_FILE_BYTES)
    delimiter, header_line, header = _find_header(path, text, required)
    for column in (*required, *optional):
        if header.count(column) > 1:
            raise BadRequest(f"{path}, row {header_line}: there are two columns called {column}")
    columns = {column: header.index(column) for column in (*required, *optional) if column in header}
    count = 0
    for line, cells in records(path, text, delimiter, strict=True):
        if line <= header_line or not any(cells):
            continue
        if any(cells[len(header) :]):
            raise BadRequest(
                f"{path}, row {line}: it has {len(cells)} values, but the header has {len(header)}"
            )
        if (count := count + 1) > most:
            raise BadRequest(f"{path} has more than the limit of {most:,} rows")
        yield Row(path, line, {column: cells[at] for column, at in columns.items() if at < len(cells)})
    if not count:
        raise BadRequest(f"{path} has no rows under its header")


def _find_header(path: str, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the delimiter, line and names of the row that has the most of the required columns."""
    rows = (
        (delimiter, line, [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells])
        for delimiter in DELIMITERS
        for line, cells in islice(records(path, text, delimiter, strict=False), HEADER_WITHIN)
    )
    best = max(rows, key=lambda row: len(set(required).intersection(row[2])), default=(",", 1, []))
    if missing := [column for column in required if column not in best[2]]:
        raise BadRequest(f"{path} has no column {missing[0]}; its header must name {', '.join(required)}")
    return best
