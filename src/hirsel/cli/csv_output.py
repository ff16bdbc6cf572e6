"""This module prints CSV in which text stays text when a spreadsheet opens it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable

from hirsel.cli.printing import Row
from hirsel.home.files import write_all
from hirsel.model.text import printable

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


class Numeral(float):
    """A numeral is a number that is written out just as it was typed."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def number_or_text(text: str) -> float | str:
    """Let `0.01` or `1e-3` be a number. `007` and a long id stay text, as a spreadsheet would drop digits."""
    return Numeral(text) if _NUMBER.fullmatch(text) else text


def show_csv(heading: Row, rows: Iterable[Row]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(_as_text(str(name)) for name in heading)
    cells = ([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(cells)
    write_all(1, text.getvalue().encode())


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet could take for a formula, a number or a truth value."""
    cell = printable(cell)
    is_plain = not cell or ((cell[0].isalpha() or cell[0] == "_") and cell.lower() not in ("true", "false"))
    return cell if is_plain else "'" + cell
