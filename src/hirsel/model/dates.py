"""This module writes points in time. It reads no clock, so the scheduler may use it."""

from __future__ import annotations

import datetime


def format_time(at: float, *, zone: bool = False) -> str:
    """Write a time in this process's zone as `2026-03-06 09:00`, with its seconds if it has any.

    With `zone` it ends in `UTC` or `+01:00`, for a reader who may be elsewhere. `parse_time` reads both.
    """
    local = datetime.datetime.fromtimestamp(int(at)).astimezone()
    text = local.strftime("%Y-%m-%d %H:%M:%S" if local.second else "%Y-%m-%d %H:%M")
    if not zone:
        return text
    offset = local.strftime("%z")
    return f"{text} {offset[:3]}:{offset[3:5]}" if local.utcoffset() else f"{text} UTC"
