"""These are the rules by which users share a pool."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import check_names
from hirsel.model.limits import MAX_OFFERINGS
from hirsel.model.text import quoted
from hirsel.model.units import parse_integer

QUOTA_FIELDS = ("gpus", "offerings")
DEFAULT_USER = "default"
"""Its quota holds for each user who has none of their own."""


class Policy(Struct, frozen=True):
    """A policy holds the pool's settings for fair share and for idle slices."""

    half_life: float = 86400.0
    """A user's past use counts half as much against their fair share after this many seconds."""
    idle_warn: float | None = None
    idle_end: float | None = None


class Quota(Struct, frozen=True, omit_defaults=True):
    """A quota limits what one user may hold at once."""

    user: str
    millicards: int | None = None
    """A slice counts as the part of its card's memory that it is."""
    offerings: dict[str, int] = {}
    configured: bool = False


def parse_user(value: object) -> str:
    if (
        not isinstance(value, str)
        or not re.fullmatch(r"[^\s/.\0][^/\0]{0,255}", value)
        or not value.isprintable()
    ):
        raise BadRequest(f"{quoted(value)} is not a user's name")
    return value


def parse_quota(user: str, fields: Mapping[str, Any]) -> Quota:
    check_names(fields, QUOTA_FIELDS)
    gpus, offerings = fields.get("gpus"), fields.get("offerings") or {}
    if gpus is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,3})?", str(gpus).strip()):
        raise BadRequest(f"gpus {quoted(gpus)} must be a number of cards, such as 4 or 0.5")
    if not isinstance(offerings, dict) or len(offerings) > MAX_OFFERINGS:
        raise BadRequest('offerings must be a table, as in offerings = { "1g.10gb" = 3 }')
    if any(isinstance(count, dict) for count in offerings.values()):
        raise BadRequest('a name with a dot needs double quotes, as in offerings = { "1g.10gb" = 3 }')
    if gpus is None and not offerings:
        raise BadRequest("a quota needs gpus, or a count for some offering")
    counts = {
        name.lower(): parse_integer(n, f"the count of {quoted(name)}", 0, 10**9)
        for name, n in offerings.items()
    }
    return Quota(parse_user(user), None if gpus is None else round(float(gpus) * 1000), counts)
