"""This module keeps the list of a node's guests, and says what is wrong among them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hirsel.guests.host_devices import on_this_host
from hirsel.guests.libvirt import Hung, Libvirt, NotInstalled
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment
from hirsel.model.text import counted

NO_LIBVIRT = "none"
_PAUSE_AFTER_A_HANG = 60.0
_ADVICE = "Guests need libvirt. [node] libvirt sets its address, and the agent's user must be allowed in."


class GuestWatch:
    """This class holds libvirt's last answer about the node's guests, and how far it can be trusted."""

    def __init__(self, uri: str | None, grace: float) -> None:
        self.libvirt = Libvirt(uri)
        self.grace = grace
        """A guest counts as deleted only after this many seconds, since tools undefine one to edit it."""
        self.guests: tuple[Guest, ...] = ()
        """These are the guests as last seen."""
        self.problem: str | None = None
        self._missing_since: dict[str, float] = {}
        """This holds, by guest, the time of the first of an unbroken run of answers that lack it."""
        self._answered_at = 0.0
        self._answered = False
        self._paused_until = 0.0
        self._guests_unknown = False
        """There may be guests, and libvirt has never said what they hold."""
        self._ever_answered = False

    async def look(self, insist: bool = False) -> None:
        """List the guests. A libvirt that hangs is asked seldom, so that it holds up few readings."""
        if self.libvirt.uri == NO_LIBVIRT or (time.monotonic() < self._paused_until and not insist):
            return
        try:
            guests = await asyncio.to_thread(lambda: on_this_host(self.libvirt.guests()))
        except HirselError as error:
            self.problem, self._answered, self._missing_since = str(error), False, {}
            self._paused_until = time.monotonic() + _PAUSE_AFTER_A_HANG * isinstance(error, Hung)
            self._guests_unknown = not self._ever_answered and not isinstance(error, NotInstalled)
        else:
            self._answered_at = time.monotonic()
            for guest in guests:
                self._missing_since.pop(guest.uuid, None)
            self.guests, self.problem, self._answered, self._paused_until = guests, None, True, 0.0
            self._guests_unknown, self._ever_answered = False, True

    async def unplug(self, uuid: str, leases: Sequence[DeviceAssignment]) -> None:
        """Take these devices out of a guest's definition."""
        try:
            for lease in leases:
                await asyncio.to_thread(self.libvirt.unplug, uuid, lease)
        finally:
            await self.look()

    def withheld(self, card: Card) -> Card:
        """Return the card with its existing devices not offered, while any guest might hold them."""
        if not self._guests_unknown:
            return card
        if card.for_guests == "whole":
            return replace(card, cut_problem="libvirt has not said whether a guest holds it")
        return replace(card, vgpus=tuple(replace(vgpu, spare=False) for vgpu in card.vgpus))

    def guest(self, uuid: str | None) -> Guest | None:
        return next((guest for guest in self.guests if guest.uuid == uuid), None)

    def missing_for(self, uuid: str) -> float | None:
        """Return the seconds for which libvirt has lacked a guest, or `None` if it is not known to."""
        if not self._answered or self.guest(uuid):
            return None
        return self._answered_at - self._missing_since.setdefault(uuid, self._answered_at)

    def findings(self, cards: Sequence[Card]) -> Iterator[Finding]:
        if self.problem:
            yield Finding("warning", "guests", self.problem, _ADVICE)
        elif self._answered and any(card.for_guests for card in cards):
            yield Finding(
                "ok", "guests", f"libvirt at {self.libvirt.uri} has {counted(len(self.guests), 'guest')}"
            )
