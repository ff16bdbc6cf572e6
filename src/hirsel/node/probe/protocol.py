"""The probe and its child exchange these messages, as one line of JSON each.

The probe sends a `Round`. The child announces each call before it makes it, so that a hang or a crash has a
culprit, and ends with `Done`.
"""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from hirsel.devices import Scan, Vendor
from hirsel.devices.changes import Change
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.monitor_settings import DeviceSettings


class Target(Struct, frozen=True, array_like=True):
    """A target is one card as its monitor names it or, with no key, the monitor itself."""

    monitor: str
    key: str | None = None


class Round(Struct, frozen=True):
    """A round asks the child to read every target but those skipped, or only one."""

    settings: DeviceSettings
    seed: str
    skip: frozenset[Target] = frozenset()
    only: Target | None = None
    folder: str | None = None
    change: tuple[str, Change] | None = None
    """In place of any reading, do this to the card `only`, if it still has this UUID."""


class Calling(Struct, frozen=True, tag="Calling"):
    target: Target
    step: Literal["import", "open", "read", "change"]
    """`open` is a monitor's first scan in this process. Later scans are `read`."""
    vendor: Vendor | None = None
    """A monitor's vendor is told before it scans, so that its cards are hidden even if its driver hangs."""


class Scanned(Struct, frozen=True, tag="Scanned"):
    target: Target
    scan: Scan


class Answered(Struct, frozen=True, tag="Answered"):
    target: Target
    card: Card
    notes: tuple[str, ...] = ()


class Failed(Struct, frozen=True, tag="Failed"):
    target: Target
    text: str
    advice: str | None = None
    forbidden: bool = False


class Done(Struct, frozen=True, tag="Done"):
    pass


Result = Scanned | Answered | Failed
Reply = Calling | Result | Done

_REPLIES: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)


def encode(message: Round | Reply) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def decode_round(line: bytes) -> Round:
    return msgspec.json.decode(line, type=Round)


def decode_reply(line: bytes) -> Reply:
    return _REPLIES.decode(line)
