"""This module makes users' text fit to print, whatever control characters or stray bytes it holds."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on, such as ESC or a newline."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    if 0xDC80 <= ord(char) <= 0xDCFF:  # a byte that was not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def quoted(value: object) -> str:
    """Quote a user's value for an error message, cut to a readable length."""
    text = str(value)
    return "'" + printable(text[:80]) + ("...'" if len(text) > 80 else "'")


def quoted_path(path: str) -> str:
    """Quote a path whole, because its end is what matters."""
    return f"'{printable(path[:4096])}'"


def readable(data: bytes) -> str:
    """Decode bytes for display, spelling out those that are not UTF-8."""
    return data.decode("utf-8", "backslashreplace")


def first_of(items: Sequence[object], most: int = 10) -> str:
    """List the first few items, as in `1, 2, 3, ...`."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 card` or `2 cards`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
