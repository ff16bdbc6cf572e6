"""This module reads points in time as people write them, and gives seconds since the epoch.

A time with no zone is in this process's zone, so a client parses what its user wrote and sends the number.
"""

from __future__ import annotations

import datetime
import re
import time
from typing import Any

from hirsel.model.dates import format_time as format_time
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted
from hirsel.model.units import parse_duration

#: The start of the year 2200, past which no time is accepted.
LATEST = 7_258_118_400

_FORMS = "write it like '2026-03-06 09:00', 2026-03-06, 17:30, 'friday 09:00' or +2h"
_WEEKDAYS = {
    name[:length]: number
    for number, name in enumerate(
        ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
    )
    for length in range(3, len(name) + 1)
}
_NEAR_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WRITTEN = re.compile(
    r"(?:(?P<date>[0-9]{4}-[0-9]{1,2}-[0-9]{1,2})|(?P<word>[a-z]+))?"
    r"(?:(?:^|[ t])(?P<clock>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,9})?)?)"
    r" ?(?P<zone>z|utc|[-+][0-9]{2}(?::?[0-5][0-9])?)?)?"
)


def parse_time(
    value: object, what: str, now: float | None = None, *, past: bool = False, after: float | None = None
) -> float:
    """Return the time that `2026-03-06 09:00`, `2026-03-06`, `17:30`, `friday 09:00` or `+2h` names.

    A number is seconds since the epoch, and a `datetime`, a `date` or a `timedelta` means what it says.
    A bare `17:30` or `friday` is the next one, or with `past` the last one. The end of a span passes its
    start as `after`, from which those two forms then count. `+2h` always counts from now.
    """
    now = time.time() if now is None else now
    named = f"{what} {quoted(str(value))}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        at = value
    elif isinstance(value, datetime.timedelta):
        at = now + value.total_seconds()
    elif (text := " ".join(str(value)[:200].lower().split())) == "now":
        at = now
    elif text.startswith(("+", "-")):
        at = now + parse_duration(text[1:], what) * (1 if text[0] == "+" else -1)
    else:
        try:
            at = _written(text, named, now, past, after)
        except BadRequest:
            raise
        except (ValueError, OverflowError) as error:
            raise BadRequest(f"{named} is not a time: {error}") from None
    if not 0 <= at <= LATEST:
        raise BadRequest(f"{named} is not between the years 1970 and 2200")
    return float(at)


def _written(text: str, named: str, now: float, past: bool, after: float | None) -> float:
    match = _WRITTEN.fullmatch(text)
    if not text or not match or (match["word"] and match["word"] not in _WEEKDAYS | _NEAR_DAYS):
        is_duration = re.fullmatch(r"(?:[0-9.]+[smhdw])+", text)
        hint = f"did you mean {'-' if past else '+'}{text}?" if is_duration else _FORMS
        raise BadRequest(f"{named} is not a time; {hint}")
    zone = _zone(match["zone"])
    hour, minute, second = (*(match["clock"] or "0:0").split(":"), "0")[:3]
    whole, _, decimals = second.partition(".")
    clock = datetime.time(int(hour), int(minute), int(whole), int(decimals.ljust(6, "0")[:6]), zone)

    def on(day: datetime.date) -> datetime.datetime:
        return datetime.datetime.combine(day, clock)

    if match["date"]:
        wall = on(datetime.date(*map(int, match["date"].split("-"))))
    elif match["word"] in _NEAR_DAYS:
        wall = on(datetime.datetime.fromtimestamp(now, zone) + datetime.timedelta(_NEAR_DAYS[match["word"]]))
    else:
        origin = now if after is None else after
        direction = -1 if past and after is None else 1
        first = datetime.datetime.fromtimestamp(origin, zone).date()
        days = [first + datetime.timedelta(direction * count) for count in range(8)]
        if match["word"]:
            days = [day for day in days if day.weekday() == _WEEKDAYS[match["word"]]]
        if match["word"] and after is not None:
            # `friday 09:00` to `friday 08:00` is a mistake to report, and not a span of a week.
            wall = on(days[0])
        else:
            wall = next(on(day) for day in days if (on(day).timestamp() > origin) == (direction > 0))
    at = wall.timestamp()
    if match["clock"] and zone is None and datetime.datetime.fromtimestamp(at).hour != wall.hour:
        raise BadRequest(f"{named} does not exist here, because the clocks go forward then")
    return at


def _zone(text: str | None) -> datetime.timezone | None:
    if text is None:
        return None
    if text in ("z", "utc"):
        return datetime.UTC
    digits = text[1:].replace(":", "")
    offset = datetime.timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return datetime.timezone(offset if text[0] == "+" else -offset)


def in_own_zone(text: str) -> str:
    """Rewrite in this process's zone each time that the pool wrote with its own."""
    zoned = r"\b2[01][0-9]{2}-[0-9]{2}-[0-9]{2} [0-9:]{5,8} (?:UTC|[-+][0-9]{2}:[0-9]{2})"

    def rewritten(match: re.Match[str]) -> str:
        try:
            return format_time(parse_time(match[0], "the time"))
        except BadRequest:  # a user's own text, which only looks like one
            return match[0]

    return re.sub(zoned, rewritten, text)


def for_the_pool(start: object, end: object, flags: tuple[str, str]) -> tuple[float | str | None, ...]:
    """Return the two ends of a span as a client sends them. Either may be `None`.

    A time is fixed here, in the caller's zone. One that counts from now is left to the pool's own clock.
    """
    first = None if start is None else parse_time(start, flags[0])
    last = None if end is None else parse_time(end, flags[1], after=first)
    return tuple(_relative(value) or at for value, at in ((start, first), (end, last)))


def _relative(value: object) -> str | None:
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():+f}s"
    text = value.strip().lower() if isinstance(value, str) else ""
    return text if text == "now" or text.startswith(("+", "-")) else None


def with_begin_parsed(options: object, now: float | None = None) -> Any:
    """Return job options with their `begin`, if they have one, in seconds since the epoch."""
    if not isinstance(options, dict) or options.get("begin") is None:
        return options
    return options | {"begin": parse_time(options["begin"], "--begin", now)}
