"""This module makes MIG instances, and destroys idle ones in their way, if those are Hirsel's own."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.devices.changes import MakeInstance, RemoveInstance
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Card, selects
from hirsel.model.gpus.partitions import Cut
from hirsel.model.records import DeviceAssignment
from hirsel.node.probe.probe import Probe, Refused
from hirsel.node.reconciler.journal import Journal, Made

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


class _Backoff(NamedTuple):
    """This is a card's last failure, and how long it is left alone after it."""

    problem: str
    pause: float
    until: float


class MigManager:
    """This class makes MIG instances on demand, and backs off from a card that refuses."""

    def __init__(self, probe: Probe, journal: Journal, hand_over: Sequence[str]) -> None:
        self._probe, self._journal, self._hand_over = probe, journal, hand_over
        self._backoffs: dict[str, _Backoff] = {}

    def marked(self, card: Card) -> Card:
        """Return the card with Hirsel's own cuts marked. It must have been read since the last change."""
        if not card.mig_profiles:
            return card
        entries = self._journal.entries
        if card.healthy:
            entries.instances = [now for made in entries.instances if (now := _as_found(made, card))]
        ours = {(made.profile, made.start) for made in entries.instances if made.card == card.uuid}
        handed = any(selects(selector, card) for selector in self._hand_over)
        cuts = tuple(replace(cut, ours=handed or (cut.profile, cut.start) in ours) for cut in card.cuts)
        return replace(card, cuts=cuts)

    def with_last_failure(self, card: Card) -> Card:
        backoff = self._backoffs.get(card.uuid)
        return (
            replace(card, cut_problem=backoff.problem)
            if backoff and time.monotonic() < backoff.until
            else card
        )

    async def make(self, card: Card, lease: DeviceAssignment) -> None:
        """Make the instance on a card freshly read and marked. After a failure, back off for a while."""
        if card.cut_problem:
            raise HirselError(card.cut_problem)
        try:
            await self._make(card, lease)
        except HirselError as error:
            before = self._backoffs.get(card.uuid)
            pause = min(2 * before.pause, _LONGEST_PAUSE) if before else _FIRST_PAUSE
            self._backoffs[card.uuid] = _Backoff(str(error), pause, time.monotonic() + pause)
            raise
        self._backoffs.pop(card.uuid, None)

    async def _make(self, card: Card, lease: DeviceAssignment) -> None:
        if (profile := card.profile(lease.profile)) is None or lease.start is None:
            raise HirselError(f"the agent cannot make a {lease.profile} on card {card.index}")
        cut = profile.at(lease.start)
        in_the_way = [other for other in card.cuts if cut.clashes(other)]
        for other in in_the_way:
            if not other.ours or _is_used(card, other):
                whose = "that is in use" if other.ours else "that Hirsel did not make"
                raise HirselError(f"cannot make a {cut.profile}: a {other.profile} {whose} is in the way")
        for other in in_the_way:
            await self._probe.change(card, RemoveInstance(other))
        entries = self._journal.entries
        gone = {(card.uuid, other.start) for other in in_the_way}
        entries.instances = [made for made in entries.instances if (made.card, made.start) not in gone]
        entries.instances.append(Made(card.uuid, cut.profile, cut.start))
        await asyncio.to_thread(self._journal.save)
        try:
            await self._probe.change(card, MakeInstance(cut))
        except Refused:  # whatever stands there now is someone else's
            entries.instances.pop()
            raise


def _as_found(made: Made, card: Card) -> Made | None:
    """Return the record brought up to date, or `None` if the instance is gone or is now someone else's."""
    if made.card != card.uuid:
        return made
    if not any((cut.profile, cut.start) == (made.profile, made.start) for cut in card.cuts):
        return None
    instance = card.instance_at(made.profile, made.start)
    if instance is None:
        return made
    return replace(made, uuid=instance.uuid) if made.uuid in (None, instance.uuid) else None


def _is_used(card: Card, cut: Cut) -> bool:
    within = {instance.uuid for instance in card.instances if instance.start == cut.start}
    return any(process.instance in within for process in card.processes)
