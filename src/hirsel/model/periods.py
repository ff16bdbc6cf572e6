"""This module reads the two ends of a past period, as `--since` and `--until` give them."""

from __future__ import annotations

import contextlib
import datetime
import re
import time

from hirsel.model.errors import BadRequest
from hirsel.model.times import format_time, parse_time
from hirsel.model.units import MAX_SECONDS, parse_duration


def parse_past(value: object, what: str, now: float) -> float:
    """Return the time that a TIME names, or that a duration reaches back to.

    A number is a duration in seconds, or if it is longer than any duration, seconds since the epoch.
    """
    if isinstance(value, str) and re.fullmatch(r"[0-9]{9,10}(\.[0-9]{1,9})?", value):
        value = float(value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    with contextlib.suppress(BadRequest):
        return now - parse_duration(value, what)
    if isinstance(value, int | float):
        is_duration = value <= MAX_SECONDS
    else:
        is_duration = bool(re.fullmatch(r"[0-9.]+ ?[a-zA-Z]*", str(value)[:200]))
    return now - parse_duration(value, what) if is_duration else parse_time(value, what, now, past=True)


def parse_period(since: object, until: object, now: float) -> tuple[float | None, float | None]:
    """Return the start and the end of a period, each `None` if it was not given."""
    start = None if since is None else parse_past(since, "--since", now)
    end = None if until is None else parse_past(until, "--until", now)
    if start is not None and start >= now:
        raise BadRequest("--since must be in the past, as in 24h, 30d or 2026-03-06")
    if start is not None and end is not None and end <= start:
        first, last = format_time(start, zone=True), format_time(end, zone=True)
        raise BadRequest(f"--until ({last}) must be later than --since ({first})")
    return start, end


def period_fields(since: object, until: object) -> dict[str, object]:
    """Return a period as a client sends it. A TIME becomes a number, as the pool may be in another zone."""
    now = time.time()
    return {"since": _sent(since, "--since", now), "until": _sent(until, "--until", now)}


def _sent(value: object, what: str, now: float) -> object:
    if value is None:
        return None
    with contextlib.suppress(BadRequest):
        parse_duration(value, what)
        return value
    return max(parse_past(value, what, now), MAX_SECONDS + 1.0)
