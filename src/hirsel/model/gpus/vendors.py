"""This module holds what a monitor says of how a job is given its cards.

It is all plain data, so the agent starts a job without calling a monitor, and a sick driver cannot delay it.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct


class Vendor(Struct, frozen=True, omit_defaults=True):
    """A maker of cards, with the variables that tell its runtime which cards a process may use."""

    name: str
    variables: tuple[str, ...] = ()
    """Each is set to the ids of a rank's cards, joined by commas."""
    device_type: str | None = None
    """This is what `HIRSEL_DEVICE` begins with, as `cuda` does in `cuda:0`. By default it is the name."""
    none_visible: str = ""
    """The variables have this value for a rank that has none of the vendor's cards."""

    def __post_init__(self) -> None:
        if isinstance(self.variables, str) or not all(map(str.isidentifier, self.variables)):
            raise ValueError(f"the variables of {self.name} must be a tuple of names, not {self.variables!r}")

    def showing(self, ids: Sequence[str]) -> dict[str, str]:
        """Return the variables that make these cards visible, and no other of the vendor's."""
        return dict.fromkeys(self.variables, ",".join(ids) or self.none_visible)

    def device(self, position: int) -> str:
        """Return a framework's name for the visible card at this position."""
        return f"{self.device_type or self.name}:{position}"


class Binding(Struct, frozen=True, omit_defaults=True):
    """A binding says how a job is given one card."""

    vendor: Vendor
    id: str | None = None
    """The vendor's variables list the card by this. By default it is the card's UUID."""
    device_files: tuple[str, ...] = ()
    """A container needs these files in order to use the card."""

    def id_of(self, uuid: str, kind: str) -> str:
        """Return what the vendor's variables call a slice of the card. An instance goes by its own UUID."""
        return uuid if kind == "mig" or self.id is None else self.id
