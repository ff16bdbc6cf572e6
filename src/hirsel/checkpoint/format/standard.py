"""This module takes apart and builds the standard library's immutable values, such as paths and dates."""

from __future__ import annotations

import datetime as dt
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DAY = ("year", "month", "day")
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _as_text(value: Any) -> list[Any]:
    return [str(value)]


def _with_zone(*names: str) -> Callable[[Any], list[Any]]:
    """Return what takes a time apart. Another library's zone becomes the offset that it has then."""

    def parts(value: Any) -> list[Any]:
        zone = value.tzinfo
        if zone is not None and type(zone) is not dt.timezone and not _has_key(zone):
            offset = value.utcoffset()
            value = value.replace(tzinfo=None if offset is None else dt.timezone(offset))
        return _fields(*names)(value)

    return parts


def _has_key(zone: Any) -> bool:
    return type(zone) is zoneinfo.ZoneInfo and bool(zone.key)


def _folded(kind: Any) -> Callable[..., Any]:
    return lambda *parts: kind(*parts[:-1], fold=parts[-1])


_KINDS: dict[type, tuple[str, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    pathlib.PosixPath: ("path", _as_text, pathlib.PosixPath),
    pathlib.PurePosixPath: ("posix-path", _as_text, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("windows-path", _as_text, pathlib.PureWindowsPath),
    dt.date: ("date", _fields(*_DAY), dt.date),
    dt.time: ("time", _with_zone(*_CLOCK), _folded(dt.time)),
    dt.datetime: ("datetime", _with_zone(*_DAY, *_CLOCK), _folded(dt.datetime)),
    dt.timedelta: ("timedelta", _fields("days", "seconds", "microseconds"), dt.timedelta),
    dt.timezone: ("timezone", lambda zone: list(zone.__getinitargs__()), dt.timezone),
    zoneinfo.ZoneInfo: ("zone", _fields("key"), zoneinfo.ZoneInfo),
    Decimal: ("decimal", _as_text, Decimal),
    Fraction: ("fraction", _fields("numerator", "denominator"), lambda top, bottom: Fraction(top, bottom)),
    uuid.UUID: ("uuid", _as_text, uuid.UUID),
    slice: ("slice", _fields("start", "stop", "step"), slice),
}
BUILDERS = {name: build for name, _, build in _KINDS.values()}


def taken_apart(value: Any) -> list[Any] | None:
    """Return a value's kind followed by its parts, or `None` if it is no such value."""
    if type(value) not in _KINDS or (type(value) is zoneinfo.ZoneInfo and not _has_key(value)):
        return None
    name, parts, _ = _KINDS[type(value)]
    return [name, *parts(value)]
