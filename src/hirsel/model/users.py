"""These records say whether a user may start jobs, and what administrators have decided about a job.

They are stored by field name, like those of `hirsel.model.records`.
"""

from __future__ import annotations

from msgspec import Struct


class Suspension(Struct, frozen=True, omit_defaults=True):
    """An administrator's order that a user start nothing."""

    by: str
    at: float
    reason: str | None = None


class UserRecord(Struct, frozen=True, omit_defaults=True):
    """What the pool knows of one user. The account is the one on the controller's machine."""

    name: str
    uid: int | None = None
    """The id that the account last had. It is `None` for a user whom only other nodes know."""
    removed: bool = False
    """The account was there once, and is gone."""
    groups: tuple[str, ...] = ()
    """The groups with a quota that the user is in, each with its `@`."""
    suspension: Suspension | None = None

    @property
    def obstacle(self) -> str | None:
        """Say why the user may start nothing, in words that anyone may see."""
        if self.suspension:
            return f"the user {self.name} is suspended"
        return f"the user {self.name} no longer has an account" if self.removed else None


class AdminDecisions(Struct, frozen=True, omit_defaults=True):
    """What administrators have done to another user's job, which that user may not undo."""

    held: bool = False
    cancelled: bool = False
    cancelled_tasks: frozenset[int] = frozenset()
    ceilings: dict[str, float] = {}
    """By option, the amount that was set. The user may choose less."""
    fixed: frozenset[str] = frozenset()
    """The other options that were set."""
