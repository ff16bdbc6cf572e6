"""What commands print. Users' text stays text: nothing in it reaches the terminal as a control code."""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from hirsel.model.text import printable


def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # whoever shares the stream made it so
            select.select([], [descriptor], [])


def _encoded(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "backslashreplace")


def say(text: str) -> None:
    """Hirsel's own words, which go to standard error."""
    with contextlib.suppress(OSError):
        write(2, _encoded("hirsel: " + "\n        ".join(map(printable, text.split("\n"))) + "\n"))


def redraw(text: str) -> None:
    """Replace the line of progress on a terminal's standard error. No text wipes it."""
    write(2, _encoded(f"\r\x1b[K{text}"))


def show_lines(lines: Iterable[str]) -> None:
    write(1, _encoded("".join(printable(line) + "\n" for line in lines)))


def show_json(value: Any) -> None:
    write(1, json.dumps(value, indent=2).encode() + b"\n")


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Columns that line up, with the last left ragged so that a narrow terminal hides nothing."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
