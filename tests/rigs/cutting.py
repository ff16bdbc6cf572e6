"""The scheduling core with nodes that do as they are told, on simulated cards, when the test lets them."""

import itertools
import uuid

from msgspec.structs import replace

from hirsel.devices.changes import MakeInstance, MakeVgpu, RemoveInstance, RemoveVgpu
from hirsel.devices.simulated.cards import changed, new_card
from hirsel.devices.simulated.models import parse_cards
from hirsel.model.external_leases import ExternalLeaseReport
from hirsel.model.gpus.cards import Survey
from hirsel.model.gpus.partitions import Cut, Vgpu
from hirsel.model.messages import Lend, Prepare, Reading
from hirsel.model.offerings import parse_offering
from hirsel.scheduling.policy.offerings import counts, free_capacities, offering_named
from hirsel.scheduling.state import events
from rigs.core import FREEZE_AFTER, CheckedPool, node, submitted


class CuttingPool(CheckedPool):
    """Each keyword is a node, with its cards as `--simulate` takes them."""

    def __init__(self, **nodes):
        super().__init__()
        self.cards, self.device_orders, self.theirs = {}, [], set()
        self._ids = itertools.count(1)
        for name, spec in nodes.items():
            hello = node(name, [new_card(*each, 0, "") for each in parse_cards(spec)], cpus=4096)
            self.cards |= {card.uuid: card for card in hello.reading.survey.cards}
            self.handle(events.Joined(hello, FREEZE_AFTER))

    def handle(self, event):
        orders = super().handle(event)
        self.device_orders += [(name, order) for name, order in orders if isinstance(order, Prepare | Lend)]
        return orders

    def submit(self, settle=True, **options):
        job = next(self._ids)
        self.handle(submitted(job, **options))
        if settle:
            self.settle()
        return job

    def complete(self, job, index=0):
        self.finish(job, index)
        self.settle()

    def borrow(self, offering, **fields):
        number = next(self._ids)
        fresh = (str(uuid.UUID(int=number * 1000 + at)) for at in itertools.count())
        fields = {"kind": "other", "holder": "cloud", "new_uuid": lambda: next(fresh)} | fields
        self.handle(events.LeaseRequested(id=number, offering=offering, **fields))
        self.settle()
        return number

    def give_back(self, loan):
        self.handle(events.LeaseReleased(loan))
        self.settle()

    def offer(self, name, **fields):
        self.handle(events.Offered(name, parse_offering(name, fields)))

    def count(self, offering):
        state = self.core.state
        return tuple(counts(state, offering_named(state, offering), free_capacities(state))[0])

    def placed(self, job):
        return (job, 0) in self.tasks and self.task(job).under_way

    def cuts_of(self, job):
        leases = (lease for rank in self.task(job).attempt.ranks for lease in rank.place.leases)
        return [(lease.card_uuid, lease.profile, lease.start) for lease in leases]

    def cut_by_hand(self, card, profile, start):
        self.theirs.add((card, start))
        self._change(card, MakeInstance(self.cards[card].profile(profile).at(start)))
        self.tell(card.partition("/")[0])

    def settle(self):
        while self.device_orders:
            self.step()

    def step(self):
        name, order = self.device_orders.pop(0)
        if isinstance(order, Prepare):
            for lease in order.leases:
                self._make(lease)
            return self.tell(name, prepared=(order.id,))
        for loan in order.loans:
            for lease in loan.leases:
                (self._remove if loan.state == "returning" else self._make)(lease)
        stages = {"returning": "returned"}
        reports = tuple(
            ExternalLeaseReport(x.id, x.version, stages.get(x.state, "ready")) for x in order.loans
        )
        return self.tell(name, loans=reports)

    def tell(self, name, **fields):
        return self.report(name, self.reading(name, **fields))

    def reading(self, name, **fields):
        cards = [card for key, card in self.cards.items() if key.startswith(f"{name}/")]
        marked = (
            replace(
                card,
                cuts=tuple(replace(cut, ours=(card.uuid, cut.start) not in self.theirs) for cut in card.cuts),
            )
            for card in cards
        )
        return Reading(Survey(tuple(marked)), **fields)

    def _make(self, lease):
        card = self.cards[lease.card_uuid]
        if lease.kind == "vgpu" and all(vgpu.device != lease.uuid for vgpu in card.vgpus):
            self._change(card.uuid, MakeVgpu(Vgpu(lease.uuid, lease.profile)))
        elif lease.kind == "mig" and card.instance_at(lease.profile, lease.start) is None:
            wanted: Cut = card.profile(lease.profile).at(lease.start)
            held = {
                x.uuid
                for task in self.tasks.values()
                if task.under_way
                for r in task.attempt.ranks
                for x in r.place.leases
            }
            for other in filter(wanted.clashes, card.cuts):
                assert (card.uuid, other.start) not in self.theirs, "an administrator's instance would go"
                assert card.instance_at(other.profile, other.start).uuid not in held, (
                    "a job's instance would go"
                )
                self._change(card.uuid, RemoveInstance(other))
            self._change(card.uuid, MakeInstance(wanted))

    def _remove(self, lease):
        if lease.kind == "vgpu":
            self._change(lease.card_uuid, RemoveVgpu(Vgpu(lease.uuid, lease.profile)))

    def _change(self, card, change):
        self.cards[card] = changed(self.cards[card], change)
