"""This module reads Slurm's counts, times and sizes, whose units differ from Hirsel's own."""

from __future__ import annotations

import re
import time

from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, UsageError

_NUMBER = "([0-9]{1,9})"
_UNIT_SECONDS = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCK = re.compile(r"([0-9]{1,2})(?::([0-9]{2})(?::([0-9]{2}))?)? ?([ap]m)?$")


def parse_count(text: str, flag: str, least: int = 1) -> int:
    if not re.fullmatch(rf"\+?{_NUMBER}", text.strip()) or int(text) < least:
        raise SlurmError(f"Invalid numeric value {quoted(text)} for {flag}")
    return int(text)


def parse_time(text: str, flag: str = "--time") -> int | None:
    """Return a time limit in seconds, rounded up to a whole minute, or `None` for no limit."""
    if text.strip().lower() in ("-1", "infinite", "unlimited"):
        return None
    if not (match := re.fullmatch(rf"(?:{_NUMBER}-)?{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?", text.strip())):
        raise UsageError(
            f"Invalid {flag} specification {quoted(text)}; write minutes, H:MM:SS or DAYS-H[:MM[:SS]]"
        )
    days, *fields = match.groups()
    units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
    seconds = int(days or 0) * 86400 + sum(int(x or 0) * unit for x, unit in zip(fields, units, strict=True))
    return -(-seconds // 60) * 60 or None


def parse_memory(text: str, flag: str) -> int:
    """Return a size in Slurm's megabytes, which are MiB."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:([kmgt])b?)?", text.strip().lower())):
        raise UsageError(
            f"Invalid {flag} specification {quoted(text)}; write a whole number, and perhaps K, M, G or T"
        )
    kilobytes = int(match[1]) << 10 * "kmgt".index(match[2] or "m")
    return -(-kilobytes // 1024)


def parse_begin(text: str, flag: str = "--begin", now: float | None = None) -> float:
    """Return the time that `now+1hour`, `16:00`, `4pm`, `tomorrow`, `12/31/26` or an ISO date names."""
    import datetime

    now = time.time() if now is None else now
    rest = text.strip().lower()
    if match := re.fullmatch(rf"now(?:([-+]){_NUMBER} ?(second|minute|hour|day|week|)s?)?", rest):
        return now + int(f"{match[1] or ''}{match[2] or 0}") * _UNIT_SECONDS[match[3] or ""]
    today = datetime.date.fromtimestamp(now)
    for name, hour in _NAMED_HOURS.items():
        rest = rest.replace(name, f"{hour}:00")
    try:
        day = None
        if match := re.search(r"today|tomorrow", rest):
            day = today + datetime.timedelta(match[0] == "tomorrow")
        elif match := re.search(r"([0-9]{4})-([0-9]{2})-([0-9]{2})", rest):
            day = datetime.date(*map(int, match.groups()))
        elif match := re.search(r"(?<![0-9:])([0-9]{2})([/.]?)([0-9]{2})(?:\2([0-9]{2}))?(?![0-9:])", rest):
            day = datetime.date(
                2000 + int(match[4]) if match[4] else today.year, int(match[1]), int(match[3])
            )
            day = day.replace(year=day.year + 1) if day < today and not match[4] else day
        clock = (rest.replace(match[0], "") if match else rest).strip(" t-")
        if not (found := _CLOCK.match(clock or ("0:00" if day else ""))) or not (found[2] or found[4]):
            raise ValueError
        hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
        wall = datetime.datetime.combine(
            day or today, datetime.time(hour, int(found[2] or 0), int(found[3] or 0))
        )
    except ValueError:
        raise UsageError(
            f"Invalid {flag} specification {quoted(text)}; write it like now+1hour, 16:00 or 2026-03-06T09:00"
        ) from None
    return (wall + datetime.timedelta(day is None and wall.timestamp() < now)).timestamp()
