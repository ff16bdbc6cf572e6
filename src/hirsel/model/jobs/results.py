"""This module says what a task may report, and keeps the last value of each name within the limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from hirsel.model import limits
from hirsel.model.records import Value
from hirsel.model.text import quoted

_NUMBER_SIZE = 8


def take_values(kept: dict[str, Value], reported: Iterable[tuple[str, object]]) -> str | None:
    """Put the reported values in `kept`, and say why the first that had to be left out was."""
    problem, size = None, sum(_size(name, value) for name, value in kept.items())
    for name, value in _flattened(reported):
        name = _encodable(name)
        if not 0 < len(name) <= limits.MAX_RESULT_NAME:
            why = f"a name must have 1 to {limits.MAX_RESULT_NAME} characters"
        elif not (value is None or isinstance(value, int | float | str)):
            why = "a value must be one number, a text, true, false or null"
        elif isinstance(plain := _plain(value), str) and len(plain) > limits.MAX_RESULT_TEXT:
            why = f"the limit for a text is {limits.MAX_RESULT_TEXT:,} characters"
        elif name not in kept and len(kept) >= limits.MAX_RESULTS:
            why = f"the limit for one task is {limits.MAX_RESULTS:,} names"
        else:
            grown = size + _size(name, plain) - (_size(name, kept[name]) if name in kept else 0)
            if grown <= limits.MAX_RESULTS_SIZE:
                kept[name], size = plain, grown
                continue
            why = f"the limit for one task's names and values is {limits.MAX_RESULTS_SIZE:,} characters"
        problem = problem or f"its result {quoted(name)} was not kept: {why}"
    return problem


def _flattened(reported: Iterable[tuple[str, object]], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Name what is in an inner object as in `test.loss`. The limit on a name is also one on nesting."""
    for name, value in reported:
        if isinstance(value, dict) and len(prefix + name) < limits.MAX_RESULT_NAME:
            yield from _flattened(value.items(), f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _plain(value: Value) -> Value:
    """Make text of a number that JSON or MessagePack cannot hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    return _encodable(value) if isinstance(value, str) else value


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _size(name: str, value: Value) -> int:
    return len(name) + (len(value) if isinstance(value, str) else _NUMBER_SIZE)
