"""A device monitor is a class that lists one kind of card, and reads one card at a time.

Monitors run in the probe's child process, on one thread. A call may block, hang or crash: the probe times
each one and blames the card that was being read.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec import Struct

from hirsel.devices.changes import Change
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.gpus.vendors import Vendor

STOP_FIRST = "stop the pool on this node with `hirsel down`, since it holds the driver open"
"""This is part of any advice to reset a card or to change its MIG mode."""
RESET_ADVICE = f"Reboot the node, or {STOP_FIRST}, and reset the card."


class Fault(Struct, frozen=True):
    """A fault is an event that makes a card unhealthy until an operator clears it. Report each once."""

    uuid: str
    text: str
    advice: str | None = None


class Scan(Struct, frozen=True):
    """A scan is what a monitor sees without touching any one card."""

    keys: tuple[str, ...] = ()
    """This holds a name for each card, in PCI order, that `read` understands in any process."""
    findings: tuple[Finding, ...] = ()
    faults: tuple[Fault, ...] = ()


class Trouble(Exception):
    """The driver or a card gives no answer. The call is tried again later, in a fresh process."""

    def __init__(self, text: str, advice: str | None = None) -> None:
        super().__init__(text)
        self.text = text
        self.advice = advice


class Forbidden(Trouble):
    """The card exists, but is not this process's to use, as outside a Slurm allocation."""


class NoOptions(Struct, frozen=True):
    """These are the options of a monitor that has none."""


class Monitor(ABC):
    """This is the base of every class that is named in the entry point group `hirsel.monitors`."""

    options_type: ClassVar[type[Struct]] = NoOptions
    """The monitor's table of the config, `[monitors.NAME]`, is checked against this."""
    automatic: ClassVar[bool] = True
    """This says whether it runs on a node whose config names no monitors."""
    vendor: Vendor | None = None
    """Without one, a card whose UUID begins `GPU-` is NVIDIA's, and any other is named after the monitor."""
    folder: str | None = None
    """It may keep files here. This is set before the first scan, except for a one-off reading."""

    def __init__(self, options: Any, seed: str) -> None:
        """Keep the options, or raise `BadRequest`. This checks configs too, so it touches no hardware.

        `seed` identifies the node, for a monitor that has to make up UUIDs.
        """
        self.options = options
        self.seed = seed

    @abstractmethod
    def scan(self) -> Scan:
        """List the cards, opening the driver if need be. Every round of readings begins with this.

        A machine without this kind of hardware is no trouble: return no keys.
        """

    @abstractmethod
    def read(self, key: str) -> Card:
        """Read one card of the last scan, touching no other, or raise `Trouble`.

        Set `problem` for a condition that passes by itself. An NVLink need be reported from only one end.
        """

    def change(self, key: str, change: Change) -> None:
        """Make or remove one slice of a card that reports MIG profiles or vGPU types, or raise `Trouble`."""
        raise Trouble("its monitor cannot change it")

    def notes(self, card: Card) -> tuple[str, ...]:
        """Return what `hirsel doctor` should add about a card that has just been read."""
        return ()
