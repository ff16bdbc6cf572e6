"""This module carries out a node's external leases. Every step is safe to repeat."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence

from hirsel.devices.changes import MakeVgpu, RemoveVgpu
from hirsel.model.errors import HirselError
from hirsel.model.external_leases import ExternalLease, ExternalLeaseReport, Stage
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import Vgpu
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment, card_of
from hirsel.model.text import quoted
from hirsel.model.units import format_duration
from hirsel.node.probe.probe import Probe, Refused
from hirsel.node.reconciler.guests import GuestWatch
from hirsel.node.reconciler.journal import Journal
from hirsel.node.reconciler.mig import MigManager

logger = logging.getLogger(__name__)

Cards = Callable[[], Awaitable[Sequence[Card]]]
"""This returns the cards, read anew if anything has changed them."""


class LeaseReconciler:
    """This class makes and removes each external lease's devices, and undoes only what it journalled."""

    def __init__(
        self,
        probe: Probe,
        journal: Journal,
        mig: MigManager,
        watch: GuestWatch,
        cards: Cards,
        spares: Sequence[str],
    ) -> None:
        self._probe, self._journal, self._mig = probe, journal, mig
        self._watch, self._cards, self._spares = watch, cards, spares
        self._settled: dict[int, ExternalLeaseReport] = {}
        """This holds the final report of each lease that is left alone until the controller changes it."""
        self._logged: set[int] = set()
        """The log has been told that these leases' guests are gone."""

    def take(self, leases: list[ExternalLease]) -> None:
        """Adopt the controller's list. A forgotten lease's devices stay, since a guest may run on them."""
        entries = self._journal.entries
        same = {(lease.id, lease.made_at) for lease in entries.loans}
        kept = {lease.id for lease in leases if (lease.id, lease.made_at) in same}
        for lease in leases:
            if lease.id not in kept and self._inherit(lease):
                kept.add(lease.id)
        entries.loans = leases
        entries.intents = {id: intents for id, intents in entries.intents.items() if id in kept}
        entries.libvirt = {id: uri for id, uri in entries.libvirt.items() if id in kept}
        self._settled = {id: report for id, report in self._settled.items() if id in kept}
        self._logged &= kept

    def _inherit(self, lease: ExternalLease) -> bool:
        """Give a new lease what is journalled of its devices, and say so, if it was split from another."""
        entries = self._journal.entries
        for old in entries.loans:
            if old.made_at == lease.made_at and set(lease.leases) <= set(old.leases):
                entries.intents[lease.id] = set(self._intents(old))
                if old.id in entries.libvirt:
                    entries.libvirt[lease.id] = entries.libvirt[old.id]
                return True
        return False

    async def restore(self, leases: Iterable[ExternalLease]) -> dict[int, str]:
        """Make again what these leases lack, as after a reboot, and return the problem of any that failed."""
        problems = {}
        for lease in leases:
            try:
                for assignment in lease.leases:
                    await self._make(lease, assignment)
            except HirselError as error:
                problems[lease.id] = str(error)
        return problems

    async def carry_out(self, problems: dict[int, str]) -> tuple[ExternalLeaseReport, ...]:
        reports = []
        for lease in self._journal.entries.loans:
            report = self._settled.get(lease.id)
            if report is None or report.version != lease.version:
                stage, problem = await self._advance(lease, problems.get(lease.id))
                report = ExternalLeaseReport(lease.id, lease.version, stage, problem)
            if report.stage in ("failed", "returned"):
                self._settled[lease.id] = report
            reports.append(report)
        return tuple(reports)

    async def _advance(self, lease: ExternalLease, problem: str | None) -> tuple[Stage, str | None]:
        if lease.state == "held":
            here = self._journal.entries.libvirt.get(lease.id) in (None, self._watch.libvirt.uri)
            if lease.guest and here and (seconds := self._watch.missing_for(lease.guest)) is not None:
                return self._without_its_guest(lease, seconds)
            return ("waiting", problem) if problem else ("ready", None)
        try:
            return await (self._give(lease) if lease.state == "making" else self._take_back(lease))
        except HirselError as error:
            return "failed" if lease.state == "making" or self._is_intact(lease) else "waiting", str(error)

    def _without_its_guest(self, lease: ExternalLease, seconds: float) -> tuple[Stage, str | None]:
        grace = format_duration(self._watch.grace)
        if seconds <= self._watch.grace:
            return (
                "waiting",
                f"libvirt no longer has the guest; the lease ends unless it is back within {grace}",
            )
        devices = ", ".join(each.device for each in lease.leases)
        if lease.id not in self._logged:
            self._logged.add(lease.id)
            logger.warning(
                "releasing lease %s (%s): %s has been gone for %s", lease.name, devices, lease.who, grace
            )
        return "abandoned", None

    async def _give(self, lease: ExternalLease) -> tuple[Stage, None]:
        guest = self._guest(lease)
        if lease.guest and guest is None:
            raise HirselError(f"libvirt no longer has {lease.who}")
        if guest:
            self._journal.entries.libvirt[lease.id] = self._watch.libvirt.uri
        await asyncio.to_thread(self._journal.save)
        for assignment in lease.leases:
            await self._make(lease, assignment)
        if guest and (lacking := [each for each in lease.leases if each.device not in guest.defined]):
            try:
                for assignment in lacking:
                    await self._intend(lease, f"plug {assignment.device}")
                    await asyncio.to_thread(self._watch.libvirt.plug, guest.uuid, assignment)
            finally:
                await self._watch.look()
        return "ready", None

    async def _make(self, lease: ExternalLease, assignment: DeviceAssignment) -> None:
        if (card := card_of(assignment, await self._cards())) is None:
            raise HirselError(f"its card {assignment.card_address or assignment.card_uuid} is missing")
        if assignment.kind == "mig" and all(instance.uuid != assignment.uuid for instance in card.instances):
            if assignment.start is None:
                raise HirselError(
                    f"its instance {assignment.uuid} is gone, and the agent cannot make it again"
                )
            if card.instance_at(assignment.profile, assignment.start) is None:
                await self._mig.make(card, assignment)
        elif assignment.kind == "vgpu":
            await self._make_vgpu(lease, assignment, card)

    async def _make_vgpu(self, lease: ExternalLease, assignment: DeviceAssignment, card: Card) -> None:
        intent, found = f"make {assignment.device}", _vgpu_at(card, assignment)
        if found is None:
            self._check_known(card, assignment)
            if assignment.device not in self._spares:
                await self._intend(lease, intent)
            try:
                await self._probe.change(card, MakeVgpu(_vgpu_of(assignment)))
            except Refused:  # whatever appears under that name is someone else's
                self._intents(lease).discard(intent)
                await asyncio.to_thread(self._journal.save)
                raise
        elif (
            found.type == assignment.profile
            and assignment.bus == "mdev"
            and lease.version
            and not assignment.borrowed
        ):
            self._intents(lease).add(intent)  # a UUID that has once been made for a lease is its own for good
        elif found.type != assignment.profile or not (assignment.borrowed or intent in self._intents(lease)):
            raise HirselError(f"someone else has made a vGPU of {found.type} as {assignment.device}")

    async def _take_back(self, lease: ExternalLease) -> tuple[Stage, str | None]:
        """Undo a lease. Devices go first where they can, so that a failure leaves the guest as it was."""
        await asyncio.to_thread(self._journal.save)  # or the next agent would make them again, for nobody
        intents = self._intents(lease)
        plugged = [x for x in lease.leases if lease.refusal is None or f"plug {x.device}" in intents]
        guest = self._guest(lease) if plugged else None
        devices = {x.device for x in lease.leases if f"make {x.device}" in intents or not lease.refusal}
        user = next((each for each in self._watch.guests if devices.intersection(each.live)), None)
        if user is None:
            for assignment in lease.leases:
                await self._remove(lease, assignment)
        if guest and (present := [each for each in plugged if each.device in guest.defined]):
            await self._watch.unplug(guest.uuid, present)
        if user:
            return "waiting", f"guest {quoted(user.name)} runs with it, and keeps it until it is shut down"
        return "returned", None

    async def _remove(self, lease: ExternalLease, assignment: DeviceAssignment) -> None:
        if f"make {assignment.device}" not in self._intents(lease):
            return
        card = card_of(assignment, await self._cards())
        self._check_known(card, assignment)
        if card and (found := _vgpu_at(card, assignment)) and found.type == assignment.profile:
            await self._probe.change(card, RemoveVgpu(found))

    def _check_known(self, card: Card | None, assignment: DeviceAssignment) -> None:
        """Raise unless a vGPU that the reading lacks is truly not there."""
        if card and card.problem:
            raise HirselError(f"card {card.index} is unhealthy: {card.problem}")
        if not (card and card.for_guests) and not self._probe.sees_all:
            raise HirselError(f"its card {assignment.card_address or assignment.card_uuid} cannot be read")

    def _is_intact(self, lease: ExternalLease) -> bool:
        """Say whether its holder could go on with the lease, as if it had never been given back."""
        if lease.refusal or lease.abandoned:
            return False
        guest = self._watch.guest(lease.guest)
        return not lease.guest or (guest is not None and all(x.device in guest.defined for x in lease.leases))

    def _guest(self, lease: ExternalLease) -> Guest | None:
        if lease.guest and self._watch.problem:
            raise HirselError(self._watch.problem)
        return self._watch.guest(lease.guest)

    def _intents(self, lease: ExternalLease) -> set[str]:
        return self._journal.entries.intents.setdefault(lease.id, set())

    async def _intend(self, lease: ExternalLease, intent: str) -> None:
        self._intents(lease).add(intent)
        await asyncio.to_thread(self._journal.save)


def _vgpu_of(assignment: DeviceAssignment) -> Vgpu:
    return Vgpu(assignment.device, assignment.profile or "", assignment.address)


def _vgpu_at(card: Card, assignment: DeviceAssignment) -> Vgpu | None:
    return next((vgpu for vgpu in card.vgpus if vgpu.device == assignment.device), None)
