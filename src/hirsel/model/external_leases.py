"""An external lease gives slices to a guest, a pod or another holder that is not a job.

The controller and the lease's node both store it by field name.
"""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from hirsel.model.errors import BadRequest
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.model.text import quoted

HolderKind = Literal["guest", "kubernetes", "other"]
LeaseState = Literal["making", "held", "returning"]


class ExternalLease(Struct, kw_only=True, omit_defaults=True):
    """Slices of one node, held until they are given back. Users see it as a lease with an id."""

    id: int
    node: str
    offering: str
    places: tuple[Placement, ...]
    """There is one placement for each time that the offering is taken."""
    kind: HolderKind
    holder: str
    made_at: float
    guest: str | None = None
    """The UUID of the guest into whose definition the node puts its devices."""
    token: str | None = None
    state: LeaseState = "making"
    version: int = 0
    """This counts changes of `state`, so that a report of an earlier one changes nothing."""
    refusal: str | None = None
    """Why it could not be made. It is then returned."""
    abandoned: bool = False
    """Its guest was deleted."""
    problem: str | None = None

    @property
    def name(self) -> str:
        return f"L{self.id}"

    @property
    def leases(self) -> list[DeviceAssignment]:
        return [lease for place in self.places for lease in place.leases]

    @property
    def who(self) -> str:
        return f"guest {quoted(self.holder)}" if self.guest else f"{quoted(self.holder)} (lease {self.name})"


Stage = Literal["ready", "failed", "waiting", "returned", "abandoned"]
"""`failed` means that the node has stopped trying, and `waiting` that it will try again."""


class ExternalLeaseReport(Struct, frozen=True, omit_defaults=True):
    """A node reports with this how far it has got with one version of a lease."""

    id: int
    version: int
    stage: Stage
    problem: str | None = None


def parse_lease_id(text: object) -> int:
    if not (match := re.fullmatch(r"l?([0-9]{1,18})", str(text).strip().lower())):
        raise BadRequest(f"{quoted(text)} is not a lease's id, such as L7; `hirsel leases` lists them")
    return int(match[1])
