"""This module prints for all commands, and lets no control code in users' text reach the terminal.

It draws by hand because importing rich's console would make `status` or `jobs` about a third slower. Only
`rich.cells` is cheap enough, and it is loaded for text that is not ASCII or must be cut.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from hirsel.home.files import write_all
from hirsel.model.text import printable


def _encoded(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "backslashreplace")


def say(text: str) -> None:
    """Print Hirsel's own words, which go to standard error."""
    with contextlib.suppress(OSError):
        write_all(2, _encoded("hirsel: " + "\n        ".join(map(printable, text.split("\n"))) + "\n"))


def redraw(text: str) -> None:
    """Replace the line of progress on a terminal's standard error. Empty text clears it."""
    write_all(2, _encoded(f"\r\x1b[K{text}"))


class ProgressLine:
    """This shows progress on standard error: redrawn on a terminal, and every ten seconds elsewhere."""

    def __init__(self) -> None:
        self._is_terminal = os.isatty(2)
        self._draw, self._interval = (redraw, 0.1) if self._is_terminal else (say, 10.0)
        self._due = time.monotonic() + (0 if self._is_terminal else 1)

    def show(self, text: str) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._interval
            self._draw(text)

    def close(self) -> None:
        if self._is_terminal:
            redraw("")


def show_lines(lines: Iterable[str]) -> None:
    write_all(1, _encoded("".join(printable(line) + "\n" for line in lines)))


Row = Sequence[object]
Line = list[tuple[str, str]]
"""A line consists of runs of text, each with a style."""
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 94, "cyan": 36}


def wants_colour() -> bool:
    return os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def styled(line: Line, colour: bool) -> str:
    runs = ((printable(text), style) for text, style in line if text)
    return "".join(f"\x1b[{_STYLES[s]}m{text}\x1b[0m" if s and colour else text for text, s in runs).rstrip()


def fitted(line: Line, width: int, pad: bool = False) -> Line:
    """Cut to so many cells, with `~` in the last if anything is lost."""
    line = [(printable(text), style) for text, style in line]
    if (length := sum(width_of(text) for text, _ in line)) <= width:
        return [*line, (" " * (width - length) * pad, "")]
    from rich.cells import set_cell_size

    kept, left = [], max(0, width - 1)
    for text, style in line:
        kept.append((set_cell_size(text, size := min(left, width_of(text))), style))
        left -= size
    return [*kept, ("~", "dim")]


def show_styled(lines: Iterable[Line]) -> None:
    colour = wants_colour()
    write_all(1, _encoded("".join(styled(line, colour) + "\n" for line in lines)))


def show_json(value: Any) -> None:
    write_all(1, json.dumps(value, indent=2).encode() + b"\n")


def show_outcome(as_json: bool, answer: Any, words: str) -> None:
    """Print the pool's answer as JSON, or else say in words what was done."""
    if as_json:
        show_json(answer)
    else:
        say(words)


def show_table(as_json: bool, answer: Any, heading: Row, rows: Iterable[Row], if_empty: str) -> None:
    """Print the pool's answer as JSON, or else its rows as a table, or else say that there are none."""
    if not as_json and (listed := list(rows)):
        show_lines(table([heading, *listed]))
    else:
        show_outcome(as_json, answer, if_empty)


def show_json_list(batches: Iterable[list[Any]]) -> None:
    """Print what `show_json` would for all the items, one non-empty batch at a time."""
    started = False
    for batch in batches:
        write_all(1, (b"," if started else b"[") + json.dumps(batch, indent=2)[1:-2].encode())
        started = True
    write_all(1, b"\n]\n" if started else b"[]\n")


def table(rows: Sequence[Row], widths: dict[int, int] | None = None) -> list[str]:
    """Align the columns, and leave the last ragged so that a narrow terminal hides nothing.

    For a table that is printed in parts, pass the same `widths` each time. It is updated, and a column
    then never narrows.
    """
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = {} if widths is None else widths
    for at, column in enumerate(zip(*cells, strict=True)):
        widths[at] = max(widths.get(at, 0), *map(width_of, column))
    return [
        "  ".join(cell + " " * (widths[at] - width_of(cell)) for at, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
