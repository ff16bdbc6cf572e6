"""Keeps the list of a node's guests, and says what is wrong among them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence

from hirsel.guests.libvirt import Hung, Libvirt
from hirsel.model.cards import Card, Finding
from hirsel.model.errors import HirselError
from hirsel.model.guests import Guest
from hirsel.model.text import counted

_PAUSE_AFTER_A_HANG = 60.0
_ADVICE = "Guests need libvirt. [node] libvirt sets its address, and the agent's user must be allowed in."


class GuestWatch:
    def __init__(self, uri: str | None) -> None:
        self.libvirt = Libvirt(uri)
        self.guests: tuple[Guest, ...] = ()
        """As last seen."""
        self.problem: str | None = None
        self._earlier: tuple[Guest, ...] | None = None
        self._answered = False
        self._paused_until = 0.0

    async def look(self, insist: bool = False) -> None:
        """A libvirt that hangs is asked seldom, so that it does not hold up the readings of the cards."""
        if time.monotonic() < self._paused_until and not insist:
            return
        try:
            guests = await asyncio.to_thread(self.libvirt.guests)
        except HirselError as error:
            self.problem, self._answered = str(error), False
            self._paused_until = time.monotonic() + _PAUSE_AFTER_A_HANG * isinstance(error, Hung)
        else:
            self._earlier = self.guests if self._answered else None
            self.guests, self.problem, self._answered, self._paused_until = guests, None, True, 0.0

    def guest(self, uuid: str | None) -> Guest | None:
        return next((guest for guest in self.guests if guest.uuid == uuid), None)

    def is_gone(self, uuid: str) -> bool:
        """Missing twice running, since some tools redefine a guest by deleting it first."""
        if self.problem or self._earlier is None:
            return False
        return all(guest.uuid != uuid for guest in (*self.guests, *self._earlier))

    def findings(self, cards: Sequence[Card]) -> Iterator[Finding]:
        if self.problem:
            yield Finding("warning", "guests", self.problem, _ADVICE)
        elif any(card.for_guests for card in cards):
            yield Finding(
                "ok", "guests", f"libvirt at {self.libvirt.uri} has {counted(len(self.guests), 'guest')}"
            )
