"""This module finds the rows and cells of `--each-row` that a spreadsheet holds for people to read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from hirsel.model.text import quoted, readable

Row = Sequence[bytes]
_SAMPLE = 100
"""This many rows tell whether a column is one of numbers."""
_FORMATTED = (
    r"[-+]?[0-9]++,[0-9]++(?:[eE][-+]?[0-9]++)?"  # 0,01
    r"|[-+]?[0-9]{1,3}(?:(?:[, '\u2019\xa0\u202f][0-9]{3})++(?:[.,][0-9]++)?"  # 10 000
    r"|(?:\.[0-9]{3})++,[0-9]++|\.[0-9]{3}\.000(?:\.000)*+)"  # 1.234,5 and 1.000.000, but no IP address
    r"|[-+]?[0-9][0-9.,]*+\s?%"
)
_ODD_CELLS = (
    (re.compile(f"\0({_FORMATTED})\0"), "if that is a number, write it plainly, as in 0.01 or 10000"),
    (re.compile(r"\0(#N/[AD]|#NV|#[^\0 ]{3,12}[!?]|###++)\0"), "that looks like a formula's error"),
)
_NUMBER = re.compile(rf"{_FORMATTED}|[-+]?[0-9.]++(e[-+]?[0-9]++)?|-?inf|nan|none|null|auto", re.IGNORECASE)
"""This matches a number, or a word that programs take in place of one."""
_TOTALS = re.compile(
    r"((grand )?totals?|total g[eé]n[eé]ral|totale|totaal|summe|gesamt\w*|ergebnis|suma"
    r"|итого|合計|合计|总计):?",
    re.IGNORECASE,
)


def row_warnings(columns: Sequence[str], rows: Sequence[Row], used: Collection[str]) -> Iterator[str]:
    """Warn of the first odd cell of each kind that a task is given, and of an odd first or last row."""
    left = list(_ODD_CELLS)
    for at, name in enumerate(columns):
        cells = b"\0".join(row[at] for row in rows).decode(errors="replace") if name in used else ""
        for pattern, advice in tuple(left):
            if found := pattern.search(f"\0{cells}\0"):
                left.remove((pattern, advice))
                yield f"--each-row gives a task {quoted(found[1])} for {{{name}}}, as it is; {advice}"
    if len(rows) < 2:
        return
    if _lacks_numbers(rows[0], rows[1:-1][:_SAMPLE] or rows[1:]):
        yield _odd_row("first", rows[0], "units")
    if _TOTALS.fullmatch(readable(rows[-1][0])):
        yield _odd_row("last", rows[-1], "totals")
    elif _lacks_numbers(rows[-1], rows[1:-1][:_SAMPLE] or rows[:1]):
        yield _odd_row("last", rows[-1], "notes")


def _lacks_numbers(row: Row, others: Sequence[Row]) -> bool:
    """Say whether a row has no number at all, though the others have a column of them."""
    return not any(map(_is_number, row)) and any(all(map(_is_number, x)) for x in zip(*others, strict=True))


def _is_number(cell: bytes) -> bool:
    return _NUMBER.fullmatch(cell.decode(errors="replace")) is not None


def _odd_row(which: str, row: Row, kind: str) -> str:
    return (
        f"the {which} row of --each-row, {quoted(readable(b','.join(row)))}, looks like a row of {kind}, "
        "and is run as a task like the others"
    )
