"""This module reads `--grid`, and finds one task's parameters without listing the combinations."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Generic, TypeVar

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import Axis, Span, Sweep
from hirsel.model.text import quoted, readable

T = TypeVar("T")
_RANGE = re.compile(rb"(-?[0-9]{1,15})-(-?[0-9]{1,15})(?::([0-9]{1,15}))?")
_QUOTED = re.compile(rb'\s*"((?:[^"]|"")*+)"\s*(?=,|\Z)')
_PUNCTUATION = re.compile(rb"[][(){},]")
_HOW_TO_QUOTE = "a value in double quotes is taken as it is"


def parse_axis(word: bytes) -> Axis:
    """Parse `NAME=V1,V2`, in which a value may be a range such as `0-4` or `0-100:10`."""
    named = f"--grid {quoted(readable(word))}"
    name, equals, listed = word.partition(b"=")
    if not equals or not listed.strip():
        raise BadRequest(f"{named} must be written like lr=0.1,0.01 or seed=0-4")
    parts: list[Span | tuple[bytes, ...]] = []
    for kind, values in groupby(_values(listed, named), type):
        group = list(values)
        if kind is Span:
            parts += [value for value in group if isinstance(value, Span)]
        else:
            parts.append(tuple(value for value in group if isinstance(value, bytes)))
    if sum(isinstance(part, Span) for part in parts) > limits.MAX_GRID_RANGES:
        raise BadRequest(f"{named} has more than the limit of {limits.MAX_GRID_RANGES:,} ranges")
    return Axis(parse_name(name.strip(), named), tuple(parts), sum(map(_length, parts)))


def parse_name(name: bytes, named: str) -> str:
    text = name.decode("utf-8", "surrogateescape")
    if not 0 < len(text) <= limits.MAX_RESULT_NAME or not text.isprintable() or re.search("[{}]", text):
        raise BadRequest(
            f"{named}: {quoted(text)} cannot be a parameter's name, which is 1 to "
            f"{limits.MAX_RESULT_NAME} printable characters with no braces"
        )
    return text


def _values(listed: bytes, named: str) -> Iterator[bytes | Span]:
    at = 0
    while at <= len(listed):
        if match := _QUOTED.match(listed, at):
            end, value = match.end(), match[1].replace(b'""', b'"')
        elif not (value := listed[at : (end := _end_of_value(listed, at, named))].strip()):
            raise BadRequest(f'{named} has an empty value; if that is meant, write it as ""')
        elif value.startswith(b'"'):
            raise BadRequest(f"{named} has a value that begins with a double quote and does not end with one")
        if len(value) > limits.MAX_LINE_BYTES:
            raise BadRequest(
                f"{named} has a value of {len(value):,} bytes; the limit is {limits.MAX_LINE_BYTES:,}"
            )
        yield _span(ends, named) if not match and (ends := _RANGE.fullmatch(value)) else value
        at = end + 1


def _end_of_value(listed: bytes, at: int, named: str) -> int:
    """Find the next comma that is in no brackets, so that `[64,64]` is one value."""
    depth = 0
    for mark in _PUNCTUATION.finditer(listed, at):
        if mark[0] != b",":
            depth = depth + 1 if mark[0] in b"[({" else max(0, depth - 1)
        elif not depth:
            return mark.start()
    if depth:
        raise BadRequest(f"{named} leaves a bracket open; {_HOW_TO_QUOTE}")
    return len(listed)


def _span(ends: re.Match[bytes], named: str) -> Span:
    first, last, step = int(ends[1]), int(ends[2]), int(ends[3] or 1)
    if last < first or not step:
        fault = "runs backwards" if step else "has a step of 0"
        raise BadRequest(f"{named}: the range {ends[0].decode()} {fault}; {_HOW_TO_QUOTE}")
    return Span(first, last + 1, step, len(ends[1]) if re.match(b"0[0-9]", ends[1]) else 0)


def _length(part: Span | tuple[bytes, ...]) -> int:
    return len(range(part.start, part.stop, part.step) if isinstance(part, Span) else part)


def combinations(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


class Parameters(Generic[T]):
    """This finds the parameters of a sweep's tasks, of which the last varies fastest.

    `row` gives a row of `--each-row` by its number. Each value is passed through `convert`.
    """

    def __init__(self, sweep: Sweep, row: Callable[[int], bytes], convert: Callable[[bytes], T]) -> None:
        self._columns, self._row, self._convert = sweep.columns, row, convert
        self._combinations = stride = combinations(sweep.axes)
        self._axes: list[tuple[Axis, int, dict[int, T]]] = []
        """Each axis has how many tasks in a row share a value of it, and the values found so far."""
        for axis in sweep.axes:
            self._axes.append((axis, stride := stride // axis.size, {}))

    def of(self, index: int) -> dict[str, T]:
        found: dict[str, T] = {}
        if self._columns:  # a row that is damaged has too few cells
            cells = self._row(index // self._combinations).split(b"\0")
            found = dict(zip(self._columns, map(self._convert, cells), strict=False))
        for axis, stride, known in self._axes:
            if (at := index // stride % axis.size) not in known:
                known[at] = self._convert(_value(axis, at))
            found[axis.name] = known[at]
        return found


def _value(axis: Axis, at: int) -> bytes:
    for part in axis.parts:
        if not isinstance(part, Span):
            if at < len(part):
                return part[at]
        elif (number := part.start + at * part.step) < part.stop:
            return b"%0*d" % (part.width, number)
        at -= _length(part)
    raise IndexError(at)


def describe(axis: Axis, most: int = 8) -> str:
    """List an axis's first few values and ranges."""
    words: list[str] = []
    for part in axis.parts[: most + 1]:
        if isinstance(part, Span):
            step = f":{part.step}" if part.step > 1 else ""
            words.append(f"{part.start:0{part.width}d}-{part.stop - 1:0{part.width}d}{step}")
        else:
            words += (readable(value[:80]) + "..." * (len(value) > 80) for value in part[: most + 1])
    return ",".join(words[:most]) + ",..." * (len(words) > most)
