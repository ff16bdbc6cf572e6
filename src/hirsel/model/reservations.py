"""A reservation books whole cards for some users between two times. It is stored by field name."""

from __future__ import annotations

import re
from typing import NamedTuple

from msgspec import Struct

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.text import quoted

MAX_RESERVATIONS = 1_000
MAX_USERS = 100
"""This counts the users and groups that one reservation names."""


class BookedCard(NamedTuple):
    """A card, known by its node's id and its own UUID."""

    node: str
    uuid: str


class Allowance(NamedTuple):
    """How much a user who is no administrator may book. `None` is no limit."""

    gpus: int | None = None
    """Cards at any one time."""
    gpu_hours: int | None = None
    ahead: float | None = None
    """The seconds from now within which a reservation must end."""


class Reservation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Whole cards on which, from `start` to `end`, only the jobs that name the reservation run."""

    id: int
    made_by: str
    users: tuple[str, ...]
    """The users who may name it, and groups after an `@`."""
    needs: ResourceRequest
    """What was asked for. A card that replaces another must meet it too."""
    start: float
    end: float
    cards: tuple[BookedCard, ...] = ()
    placed_at: float = 0.0
    """When it was made, or last moved."""
    reason: str | None = None

    @property
    def name(self) -> str:
        return f"R{self.id}"


def parse_reservation_id(text: object) -> int:
    if not (match := re.fullmatch(r"r?0*([1-9][0-9]{0,17})", str(text).strip().lower())):
        raise BadRequest(
            f"{quoted(text)} is not a reservation's id, such as R7; `hirsel reservations` lists them"
        )
    return int(match[1])
