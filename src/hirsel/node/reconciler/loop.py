"""Each round carries out the orders, repairs what is leased, and reads the cards and guests.

A round is never cut short by a broken link, and rounds go on while there is none.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hirsel.config.settings import NodeSettings
from hirsel.home.background_tasks import BackgroundTasks
from hirsel.home.layout import Home
from hirsel.model.errors import HirselError
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card, Finding, Survey, selects
from hirsel.model.messages import Lend, Look, Looked, Prepare, Reading
from hirsel.model.records import card_of
from hirsel.model.text import quoted
from hirsel.node.probe import Probe
from hirsel.node.reconciler.guests import GuestWatch
from hirsel.node.reconciler.journal import Journal
from hirsel.node.reconciler.leases import LeaseReconciler
from hirsel.node.reconciler.mig import MigManager
from hirsel.node.reconciler.pacing import Pacing

DeviceOrder = Prepare | Lend | Look


class DeviceReconciler:
    """The reconciler is the only part of the agent that changes cards or guests, one round at a time."""

    def __init__(self, home: Home, settings: NodeSettings, probe: Probe) -> None:
        self.probe = probe
        self._pacing = Pacing(settings.probe_every, settings.foreign_tolerance)
        self._spares, self._hand_over = settings.vgpus, settings.hand_over
        self._journal = Journal(home.device_journal)
        self._mig = MigManager(probe, self._journal, settings.hand_over)
        self._watch = GuestWatch(settings.libvirt, settings.guest_grace)
        self._leases = LeaseReconciler(
            probe, self._journal, self._mig, self._watch, self._cards, self._spares
        )
        self._working = asyncio.Lock()
        self._rounds = BackgroundTasks()
        self._survey, self._survey_after = Survey(), -1
        self._ended_at: float | None = None
        self._last_cards: tuple[Card, ...] | None = None

    @property
    def every(self) -> float:
        """Return the seconds to wait before the next round."""
        return self._pacing.interval(time.monotonic())

    @property
    def journalled_leases(self) -> list[ExternalLease] | None:
        """Return `None` where there is no journal, since one that was lost says nothing of what is leased."""
        leases = self._journal.entries.loans
        return leases if leases or os.path.exists(self._journal.path) else None

    def hurry(self) -> None:
        """Shorten the wait between rounds for a few seconds, because a card's memory is about to be freed."""
        self._pacing.hurry(time.monotonic())

    async def round(self, orders: Sequence[DeviceOrder] = ()) -> tuple[Reading, list[Looked]]:
        return await self._rounds.see_through(self._round(orders))

    async def last_cards(self) -> tuple[Card, ...]:
        """Return the cards as the last round left them, with every leased device restored."""
        return (await self.round())[0].survey.cards if self._last_cards is None else self._last_cards

    async def last_findings(self) -> tuple[Finding, ...]:
        await self.last_cards()
        return self._survey.findings

    async def keep_leases(self) -> None:
        """Run rounds while no controller asks for them, since after a reboot the guests cannot wait."""
        while True:
            idle = self._ended_at is None or time.monotonic() - self._ended_at > max(2 * self.every, 1.0)
            if self._journal.entries.loans and idle and not self._rounds.unfinished:
                await self.round()
            await asyncio.sleep(max(self.every, 1.0))

    async def restore(self) -> dict[str, str | None]:
        """Make the leased vGPUs again, without asking libvirt, and return each lease's problem."""
        async with self._working:
            self._survey_after = -1
            leases = list(filter(_is_for_a_guest, self._journal.entries.loans))
            problems = await self._leases.restore(leases)
            return {f"{lease.name}, of {lease.who}": problems.get(lease.id) for lease in leases}

    async def _round(self, orders: Sequence[DeviceOrder]) -> tuple[Reading, list[Looked]]:
        async with self._working:
            self._survey_after = -1
            for order in orders:
                if isinstance(order, Lend):
                    self._leases.take(order.loans)
            problems = await self._leases.restore(filter(self._should_be_there, self._journal.entries.loans))
            preparing = [order for order in orders if isinstance(order, Prepare)]
            for order in preparing:
                await self._prepare(order)
            looks = [order for order in orders if isinstance(order, Look)]
            if any(card.for_guests for card in await self._cards()) or self._has_guests():
                await self._watch.look(insist=bool(looks))
            looked = [Looked(look.call, await self._unplug(look)) for look in looks]
            leases = await self._leases.carry_out(problems)
            cards = tuple(map(self._watch.withheld, await self._cards()))
            findings = (*self._survey.findings, *self._findings(cards), *await self._save())
            self._ended_at, self._last_cards = time.monotonic(), cards
            self._pacing.observe(cards, self._ended_at)
            return Reading(
                Survey(cards, findings),
                guests=self._watch.guests,
                guest_problem=self._watch.problem,
                loans=leases,
                prepared=tuple(order.id for order in preparing),
            ), looked

    def _should_be_there(self, lease: ExternalLease) -> bool:
        return lease.state == "held" or (self._ended_at is None and _is_for_a_guest(lease))

    def _has_guests(self) -> bool:
        return any(lease.guest for lease in self._journal.entries.loans)

    async def _cards(self) -> tuple[Card, ...]:
        if self._survey_after != self.probe.changes:
            self._survey_after = self.probe.changes
            survey = await self.probe.read()
            self._survey = replace(survey, cards=tuple(self._marked(card) for card in survey.cards))
        return tuple(map(self._mig.with_last_failure, self._survey.cards))

    def _marked(self, card: Card) -> Card:
        if not card.vgpus:
            return self._mig.marked(card)
        return replace(card, vgpus=tuple(replace(v, spare=v.device in self._spares) for v in card.vgpus))

    async def _prepare(self, order: Prepare) -> None:
        with contextlib.suppress(HirselError):  # the card's reading says why
            for assignment in order.leases:
                card = card_of(assignment, await self._cards())
                if card and card.instance_at(assignment.profile, assignment.start) is None:
                    await self._mig.make(card, assignment)

    async def _unplug(self, look: Look) -> str | None:
        if look.unplug is None:
            return None
        try:
            await self._watch.unplug(*look.unplug)
        except HirselError as error:
            return str(error)
        return None

    async def _save(self) -> list[Finding]:
        try:
            if self._journal.unsaved:
                await asyncio.to_thread(self._journal.save)
        except HirselError as error:
            return [Finding("error", "leases", str(error), "Free some room, or a reboot may lose vGPUs.")]
        return []

    def _findings(self, cards: Sequence[Card]) -> Iterator[Finding]:
        yield from self._watch.findings(cards)
        for card in cards:
            if card.cut_problem and card.mig_profiles:
                text = f"cannot be cut: {card.cut_problem}"
                yield Finding("warning", f"card {card.index}", text, "It is tried again by itself.")
        for selector in self._hand_over:
            if not any(card.mig_mode and selects(selector, card) for card in cards):
                yield Finding(
                    "warning", "[node] hand_over", f"{quoted(selector)} matches no card in MIG mode"
                )
        present = {vgpu.device for card in cards for vgpu in card.vgpus}
        for device in self._spares:
            if device not in present:
                yield Finding(
                    "warning", "[node] vgpus", f"there is no vGPU {device}", "Make it, or unlist it."
                )


def _is_for_a_guest(lease: ExternalLease) -> bool:
    """Count even a lease still being made: the agent may have stopped before it heard that it was held."""
    return lease.state != "returning" and bool(lease.leases[0].bus)
