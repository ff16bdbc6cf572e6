"""This module prints CSV in which text stays text when a spreadsheet opens it."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable

from hirsel.cli.printing import Row, write
from hirsel.model.text import printable


def show_csv(heading: Row, rows: Iterable[Row]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(heading)
    cells = ([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(cells)
    write(1, text.getvalue().encode())


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet could take for a formula, a number or a truth value."""
    cell = printable(cell)
    is_plain = not cell or ((cell[0].isalpha() or cell[0] == "_") and cell.lower() not in ("true", "false"))
    return cell if is_plain else "'" + cell
