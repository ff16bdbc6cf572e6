"""These are the rules by which users share a pool."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import check_names
from hirsel.model.limits import MAX_OFFERINGS
from hirsel.model.text import quoted
from hirsel.model.units import MIB, parse_cpus, parse_integer, parse_size

QUOTA_FIELDS = ("gpus", "cpus", "mem", "offerings")
DEFAULT_USER = "default"
"""Its quota holds for each user who has none of their own."""


class Policy(Struct, frozen=True):
    """A policy holds the pool's settings for fair share and for idle slices."""

    half_life: float = 86400.0
    """A user's past use counts half as much against their fair share after this many seconds."""
    idle_warn: float | None = None
    idle_end: float | None = None


class Quota(Struct, frozen=True, omit_defaults=True):
    """A quota limits what one user, or all the members of a group together, may hold at once."""

    user: str
    """A user's name, `default`, or `@` and the name of a Unix group."""
    millicards: int | None = None
    """A slice counts as the part of its card's memory that it is."""
    offerings: dict[str, int] = {}
    configured: bool = False
    millicpus: int | None = None
    memory_bytes: int | None = None

    @property
    def is_of_group(self) -> bool:
        return self.user.startswith("@")


def parse_user(value: object) -> str:
    if (
        not isinstance(value, str)
        or not re.fullmatch(r"[^\s/.\0][^/\0]{0,255}", value)
        or not value.isprintable()
    ):
        raise BadRequest(f"{quoted(value)} is not a user's name")
    return value


def parse_quota(user: str, fields: Mapping[str, Any], before: Quota | None = None) -> Quota:
    """Return a quota with these limits, and the rest of those in `before`. A limit of `none` is lifted."""
    check_names(fields, QUOTA_FIELDS)
    if parse_user(user) == "@":
        raise BadRequest("a group's name must follow the @, as in @lab")
    before, offerings = before or Quota(user), fields.get("offerings") or {}
    if not isinstance(offerings, dict) or len(offerings) > MAX_OFFERINGS:
        raise BadRequest('offerings must be a table, as in offerings = { "1g.10gb" = 3 }')
    if any(isinstance(count, dict) for count in offerings.values()):
        raise BadRequest('a name with a dot needs double quotes, as in offerings = { "1g.10gb" = 3 }')
    if not offerings and all(fields.get(name) is None for name in ("gpus", "cpus", "mem")):
        raise BadRequest("a quota needs gpus, cpus, mem, or a count for some offering")

    def limit(name: str, parse: Callable[[object, str], int], earlier: int | None) -> int | None:
        value = fields.get(name)
        return earlier if value is None else None if _is_none(value) else parse(value, name)

    counts = dict(before.offerings)
    for name, count in offerings.items():
        if _is_none(count):
            counts.pop(name.lower(), None)
        else:
            counts[name.lower()] = parse_integer(count, f"the count of {quoted(name)}", 0, 10**9)
    if type(mem := fields.get("mem")) is int and 0 < mem < MIB:
        raise BadRequest(f"mem {mem} has no unit; did you mean {mem}GB?")
    return Quota(
        user,
        limit("gpus", _parse_cards, before.millicards),
        counts,
        millicpus=limit("cpus", _parse_cpus_or_zero, before.millicpus),
        memory_bytes=limit("mem", parse_size, before.memory_bytes),
    )


def _is_none(value: object) -> bool:
    return str(value).strip().lower() in ("none", "unlimited") and value is not None


def _parse_cards(value: object, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,3})?", text := str(value).strip()):
        raise BadRequest(f"{what} {quoted(value)} must be a number of cards, such as 4 or 0.5")
    return round(float(text) * 1000)


def _parse_cpus_or_zero(value: object, what: str) -> int:
    return 0 if str(value).strip() == "0" else parse_cpus(value, what)


def format_cards(millicards: int) -> str:
    """Write a count as in `1 GPU` or `0.5 GPUs`."""
    return f"{millicards / 1000:g} GPU{'s' * (millicards != 1000)}"
