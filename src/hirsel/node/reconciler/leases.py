"""Carries out a node's loans. Every step is safe to repeat, and only what the journal names is undone."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from hirsel.devices.changes import MakeVgpu, RemoveVgpu
from hirsel.model.errors import HirselError
from hirsel.model.external_leases import ExternalLease, ExternalLeaseReport, Stage
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import Vgpu
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment, card_of
from hirsel.model.text import quoted
from hirsel.node.probe.probe import Probe, Refused
from hirsel.node.reconciler.guests import GuestWatch
from hirsel.node.reconciler.journal import Journal
from hirsel.node.reconciler.mig import MigManager

Cards = Callable[[], Awaitable[Sequence[Card]]]
"""The cards, read anew if anything has changed them."""


class LeaseReconciler:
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
        """The last word on loans that are not touched again until the controller changes them."""

    def take(self, loans: list[ExternalLease]) -> None:
        """The devices of a loan that the pool has forgotten are left alone: a guest may run on them."""
        entries = self._journal.entries
        same = {(loan.id, loan.made_at) for loan in entries.loans}
        kept = {loan.id for loan in loans if (loan.id, loan.made_at) in same}
        entries.loans = loans
        entries.intents = {id: intents for id, intents in entries.intents.items() if id in kept}
        entries.libvirt = {id: uri for id, uri in entries.libvirt.items() if id in kept}
        self._settled = {id: report for id, report in self._settled.items() if id in kept}

    async def restore(self, loans: Iterable[ExternalLease]) -> dict[int, str]:
        """Make again what these loans lack, as after a reboot, and return the problem of any that failed."""
        problems = {}
        for loan in loans:
            try:
                for lease in loan.leases:
                    await self._make(loan, lease)
            except HirselError as error:
                problems[loan.id] = str(error)
        return problems

    async def carry_out(self, problems: dict[int, str]) -> tuple[ExternalLeaseReport, ...]:
        reports = []
        for loan in self._journal.entries.loans:
            report = self._settled.get(loan.id)
            if report is None or report.version != loan.version:
                report = ExternalLeaseReport(
                    loan.id, loan.version, *await self._advance(loan, problems.get(loan.id))
                )
            if report.stage in ("failed", "returned"):
                self._settled[loan.id] = report
            reports.append(report)
        return tuple(reports)

    async def _advance(self, loan: ExternalLease, problem: str | None) -> tuple[Stage, str | None]:
        if loan.state == "held":
            here = self._journal.entries.libvirt.get(loan.id) in (None, self._watch.libvirt.uri)
            if loan.guest and here and self._watch.is_gone(loan.guest):
                return "abandoned", None
            return ("waiting", problem) if problem else ("ready", None)
        try:
            return await (self._give(loan) if loan.state == "making" else self._take_back(loan))
        except HirselError as error:
            return "failed" if loan.state == "making" or self._is_intact(loan) else "waiting", str(error)

    async def _give(self, loan: ExternalLease) -> tuple[Stage, None]:
        guest = self._guest(loan)
        if loan.guest and guest is None:
            raise HirselError(f"libvirt no longer has {loan.who}")
        if guest:
            self._journal.entries.libvirt[loan.id] = self._watch.libvirt.uri
        await asyncio.to_thread(self._journal.save)
        for lease in loan.leases:
            await self._make(loan, lease)
        if guest and (lacking := [lease for lease in loan.leases if lease.device not in guest.defined]):
            try:
                for lease in lacking:
                    await self._intend(loan, f"plug {lease.device}")
                    await asyncio.to_thread(self._watch.libvirt.plug, guest.uuid, lease)
            finally:
                await self._watch.look()
        return "ready", None

    async def _make(self, loan: ExternalLease, lease: DeviceAssignment) -> None:
        if (card := card_of(lease, await self._cards())) is None:
            raise HirselError(f"its card {lease.card_address or lease.card_uuid} is missing")
        if lease.kind == "mig" and all(instance.uuid != lease.uuid for instance in card.instances):
            if lease.start is None:
                raise HirselError(f"its instance {lease.uuid} is gone, and the agent cannot make it again")
            if card.instance_at(lease.profile, lease.start) is None:
                await self._mig.make(card, lease)
        elif lease.kind == "vgpu":
            await self._make_vgpu(loan, lease, card)

    async def _make_vgpu(self, loan: ExternalLease, lease: DeviceAssignment, card: Card) -> None:
        intent, found = f"make {lease.device}", _vgpu_at(card, lease)
        if found is None:
            self._check_known(card, lease)
            if lease.device not in self._spares:
                await self._intend(loan, intent)
            try:
                await self._probe.change(card, MakeVgpu(_vgpu_of(lease)))
            except Refused:  # whatever appears under that name is someone else's
                self._intents(loan).discard(intent)
                await asyncio.to_thread(self._journal.save)
                raise
        elif found.type == lease.profile and lease.bus == "mdev" and loan.version and not lease.borrowed:
            self._intents(loan).add(intent)  # a UUID that has once been made for a loan is its own for good
        elif found.type != lease.profile or not (lease.borrowed or intent in self._intents(loan)):
            raise HirselError(f"someone else has made a vGPU of {found.type} as {lease.device}")

    async def _take_back(self, loan: ExternalLease) -> tuple[Stage, str | None]:
        """Devices go first where they can, so that a failure leaves the guest as it was."""
        await asyncio.to_thread(self._journal.save)  # or the next agent would make them again, for nobody
        intents = self._intents(loan)
        plugged = [x for x in loan.leases if loan.refusal is None or f"plug {x.device}" in intents]
        guest = self._guest(loan) if plugged else None
        devices = {
            lease.device for lease in loan.leases if f"make {lease.device}" in intents or not loan.refusal
        }
        user = next((each for each in self._watch.guests if devices.intersection(each.live)), None)
        if user is None:
            for lease in loan.leases:
                await self._remove(loan, lease)
        if guest and (present := [lease for lease in plugged if lease.device in guest.defined]):
            await self._watch.unplug(guest.uuid, present)
        if user:
            return "waiting", f"guest {quoted(user.name)} runs with it, and keeps it until it is shut down"
        return "returned", None

    async def _remove(self, loan: ExternalLease, lease: DeviceAssignment) -> None:
        if f"make {lease.device}" not in self._intents(loan):
            return
        card = card_of(lease, await self._cards())
        self._check_known(card, lease)
        if card and (found := _vgpu_at(card, lease)) and found.type == lease.profile:
            await self._probe.change(card, RemoveVgpu(found))

    def _check_known(self, card: Card | None, lease: DeviceAssignment) -> None:
        """Raise unless a vGPU that the reading lacks is truly not there."""
        if card and card.problem:
            raise HirselError(f"card {card.index} is unhealthy: {card.problem}")
        if not (card and card.for_guests) and not self._probe.sees_all:
            raise HirselError(f"its card {lease.card_address or lease.card_uuid} cannot be read")

    def _is_intact(self, loan: ExternalLease) -> bool:
        """Its holder could go on with it, as if it had never been given back."""
        if loan.refusal or loan.abandoned:
            return False
        guest = self._watch.guest(loan.guest)
        return not loan.guest or (guest is not None and all(x.device in guest.defined for x in loan.leases))

    def _guest(self, loan: ExternalLease) -> Guest | None:
        if loan.guest and self._watch.problem:
            raise HirselError(self._watch.problem)
        return self._watch.guest(loan.guest)

    def _intents(self, loan: ExternalLease) -> set[str]:
        return self._journal.entries.intents.setdefault(loan.id, set())

    async def _intend(self, loan: ExternalLease, intent: str) -> None:
        self._intents(loan).add(intent)
        await asyncio.to_thread(self._journal.save)


def _vgpu_of(lease: DeviceAssignment) -> Vgpu:
    return Vgpu(lease.device, lease.profile or "", lease.address)


def _vgpu_at(card: Card, lease: DeviceAssignment) -> Vgpu | None:
    return next((vgpu for vgpu in card.vgpus if vgpu.device == lease.device), None)
