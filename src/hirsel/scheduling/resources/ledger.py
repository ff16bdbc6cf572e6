"""A node's ledger records the allocations on it, and works out the capacity that they leave."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec.structs import replace

from hirsel.model.dates import format_time
from hirsel.model.disk_use import ShortDisk
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.guests import Guest
from hirsel.model.messages import RankUse
from hirsel.model.records import DeviceAssignment, Job, Node, Placement, card_of
from hirsel.scheduling.resources.allocation import AnyAllocation, JobAllocation
from hirsel.scheduling.resources.attribution import CardUse, measured_grants
from hirsel.scheduling.resources.baseline import Baseline
from hirsel.scheduling.resources.capacity import Capacity, CardCapacity
from hirsel.scheduling.resources.card_usage import NO_GRANT, CardAccount, card_capacities, partitioner_of
from hirsel.scheduling.resources.partitions import Partitioner
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt

_LISTING_ORDER = ("granted", "preparing", "leased", "unknown")


class NodeLedger:
    """One node: its state, the allocations on it, and the capacity that they leave.

    It keeps running totals, so a change costs the same however many allocations there are. Only `PoolLedger`
    calls `add` and `remove`, save for `unknown` allocations, which no user is charged for.
    """

    def __init__(
        self, record: Node, grant_of: Callable[[int], int | None], clock: Callable[[], float]
    ) -> None:
        self.record, self.id = record, record.info.id
        self.keeper: str | None = None
        """The keeper behind the node's link, or `None` while there is no link."""
        self.lost_for = 0.0
        self._made_at = clock()
        self.disk_problem: str | None = None
        self.short_disks: tuple[ShortDisk, ...] = ()
        self.leaving = False
        self.findings: tuple[Finding, ...] = ()
        self.rank_usage: dict[tuple[int, int], RankUse] = {}
        """The latest reading of each rank that runs here, by ticket and rank."""
        self.clearing: set[int] = set()
        """Attempts that were written off but still run here. Until they are gone, nothing is free."""
        self.dying: set[tuple[int, int]] = set()
        """The ranks of those attempts that have yet to end, by ticket and rank."""
        self.reported: set[int] = set()
        """The attempts that its keepers held when it last joined."""
        self.unknown: dict[int, UnknownAttempt] = {}
        """Its attempts that the store has no record of, by ticket."""
        self.holdings: dict[int, JobAllocation] = {}
        """Its `granted` allocations, by id."""
        self.loans: dict[int, ExternalLease] = {}
        """The stored records of its `leased` allocations."""
        self.guests: tuple[Guest, ...] = ()
        self.guest_problem: str | None = None
        self.watchers: list[Callable[[], None]] = []
        """These are called whenever the node or its capacity may have changed."""
        self.baselines: defaultdict[str, Baseline] = defaultdict(Baseline)
        """By card, what its readings so far have shown."""
        self.assumed_use: dict[str, CardUse] = {}
        """By card, the use that an imagined ledger has in place of a reading."""
        self.forecasts: dict[object, Capacity] = {}
        """A cache of imagined capacities, which is emptied whenever the real one changes."""
        self.ends: dict[int, float] | None = None
        """A cache of when each grant must have ended. `PoolLedger.forget_ends` empties it."""
        self._grant_of, self._clock = grant_of, clock
        self._allocations: dict[tuple[str, int], AnyAllocation] = {}
        self._millicpus = self._memory_bytes = 0
        self._granted: defaultdict[str, dict[object, tuple[int, DeviceAssignment]]] = defaultdict(dict)
        """By card, the devices that jobs hold, each with its grant."""
        self._granted_bytes: Counter[str] = Counter()
        self._accounts: list[CardAccount] | None = None
        self._freeing = False
        self._summary: list[object] | None = None
        self._capacities: dict[str, Capacity] = {}

    @property
    def name(self) -> str:
        return self.record.info.name

    @property
    def state(self) -> str:
        if self.keeper is None:
            return "stopped" if self.record.stopped else "lost"
        return "draining" if self.record.draining else "up"

    @property
    def left_at(self) -> float | None:
        """Since when it is known to be away. If it left while no controller ran, that is this one's start."""
        return None if self.keeper else self.record.left_at or self._made_at

    @property
    def in_service(self) -> bool:
        """Whether `--each-node` counts the node, and so waits for it if it is away."""
        return not self.record.draining and not self.record.dead

    @property
    def obstacle(self) -> str | None:
        """Why nothing can start here, worded to follow the node's name."""
        if self.keeper is None:
            return f"is {self.state}" + (f", and drained{plan}" if (plan := self.plan_in_words) else "")
        if self.record.draining:
            return "is draining" + self.plan_in_words
        if self.leaving:
            return "is being stopped"
        if self.unknown and any(each.allocation is None for each in self.unknown_running()):
            return "runs ranks that the store does not know, which may use any of its cards"
        if self.clearing:
            return "is ending ranks that were requeued while it was lost"
        return self.disk_problem and f"has no room for logs ({self.disk_problem})"

    @property
    def plan_in_words(self) -> str:
        """The times and the reason of its drain, worded to follow `drained` or `draining`."""
        if (plan := self.record.maintenance) is None:
            return ""
        times = (("from", plan.start), ("until", plan.end))
        span = "".join(f" {word} {format_time(at, zone=True)}" for word, at in times if at)
        return span + (f" ({plan.reason})" if plan.reason else "")

    def card(self, uuid: str) -> Card | None:
        return next((card for card in self.record.cards if card.uuid == uuid), None)

    def unknown_running(self) -> list[UnknownAttempt]:
        return [attempt for attempt in self.unknown.values() if attempt.live]

    def add(self, allocation: AnyAllocation) -> None:
        """Enter an allocation. A lease that is entered again replaces its earlier entry."""
        self._allocations[allocation.state, allocation.id] = allocation
        if isinstance(allocation.holder, ExternalLease):
            self.loans[allocation.id] = allocation.holder
        else:
            grant = allocation.id if allocation.state == "granted" else NO_GRANT
            self._count(allocation, grant, allocation.by_node[self.id], 1)
            if grant:
                self.holdings[grant] = allocation
        self.invalidate()

    def remove(self, allocation: AnyAllocation) -> None:
        del self._allocations[allocation.state, allocation.id]
        if allocation.state == "leased":
            del self.loans[allocation.id]
        else:
            self._count(allocation, NO_GRANT, allocation.by_node[self.id], -1)
            if allocation.state == "granted":
                del self.holdings[allocation.id]
        self.invalidate()

    def imagined(
        self, cards: tuple[Card, ...], gone: Collection[int], taken: Sequence[Placement]
    ) -> NodeLedger:
        """Return a copy for forecasts, without the grants in `gone` and with the placements in `taken`."""
        then = NodeLedger(replace(self.record, cards=cards), lambda ticket: None, self._clock)
        then.loans, then.guests = self.loans, self.guests
        for each in self.job_allocations():
            if each.state != "granted" or each.id not in gone:
                then._count(each, each.id if each.state == "granted" else NO_GRANT, each.by_node[self.id], 1)
        then._count(None, NO_GRANT, taken, 1)
        return then

    def read(self, cards: tuple[Card, ...]) -> None:
        """Take a new reading. Watchers hear of it only if it changes what is free."""
        before = self._free()
        self.record.cards = cards
        self._update_baselines(accounts := self._new_accounts())
        self._add_up(accounts)
        if self._free() != before:
            self._invalidate_capacities()

    @property
    def freeing(self) -> bool:
        """Whether the driver has yet to free an ended process's memory, so that more capacity is coming."""
        self.accounts()
        return self._freeing

    def invalidate(self) -> None:
        self._accounts = None
        self._invalidate_capacities()

    def allocations(self) -> list[AnyAllocation]:
        """Return the grants, then the preparations, then the leases, each oldest first."""
        return sorted(self._allocations.values(), key=lambda each: _LISTING_ORDER.index(each.state))

    def job_allocations(self) -> list[JobAllocation]:
        return [each for each in self.allocations() if isinstance(each.holder, Job)]

    def places(self) -> Iterator[Placement]:
        """Yield everything that is held here, by anyone."""
        return (place for each in self._allocations.values() for place in each.by_node[self.id])

    def accounts(self) -> list[CardAccount]:
        return self._add_up(self._new_accounts()) if self._accounts is None else self._accounts

    def sound_slices(self) -> set[str]:
        return {uuid for account in self.accounts() for uuid in account.sound_slices()}

    def free(self) -> Capacity:
        if "now" not in self._capacities:
            info = self.record.info
            millicpus, memory_bytes = info.millicpus - self._millicpus, info.memory_bytes - self._memory_bytes
            self._capacities["now"] = Capacity(info, millicpus, memory_bytes, *self._slices(drained=False))
        return self._capacities["now"]

    def free_if_drained(self) -> Capacity:
        """Return the capacity there would be if the pool's own jobs ended."""
        if "drained" not in self._capacities:
            info = self.record.info
            cards, partitioners = self._slices(drained=True)
            load = self.held()[0] / info.millicpus + sum(card.load for card in cards) / max(1, len(cards))
            self._capacities["drained"] = Capacity(
                info, info.millicpus, info.memory_bytes, cards, partitioners, load
            )
        return self._capacities["drained"]

    def total(self) -> Capacity:
        """Return the capacity there would be if every card were healthy and nobody used it."""
        if "ever" not in self._capacities:
            info = self.record.info
            unused = [CardAccount(replace(card, cut_problem=None)) for card in self.record.cards]
            cards, partitioners = _slices(unused, 0, (), drained=False)
            self._capacities["ever"] = Capacity(info, info.millicpus, info.memory_bytes, cards, partitioners)
        return self._capacities["ever"]

    def held(self) -> tuple[int, int]:
        """Return the thousandths of a CPU, and the bytes of RAM, that jobs hold."""
        return self._millicpus, self._memory_bytes

    def _count(self, key: object, grant: int, places: Sequence[Placement], sign: int) -> None:
        """Add a job's placements to the running totals, or with a `sign` of -1 take them out."""
        for rank, place in enumerate(places):
            self._millicpus += sign * place.millicpus
            self._memory_bytes += sign * place.memory_bytes
            for at, lease in enumerate(place.leases):
                self._granted_bytes[lease.card_uuid] += sign * lease.memory_bytes
                if sign > 0:
                    self._granted[lease.card_uuid][key, rank, at] = grant, lease
                else:
                    del self._granted[lease.card_uuid][key, rank, at]

    def _new_accounts(self) -> list[CardAccount]:
        """Return an account for each card, with its devices but no reading attributed yet."""
        accounts = {
            card.uuid: CardAccount(card, [*self._granted[card.uuid].values()], self._granted_bytes[card.uuid])
            for card in self.record.cards
        }
        for lease in (lease for external in self.loans.values() for lease in external.leases):
            if card := card_of(lease, self.record.cards):
                accounts[card.uuid].lent.append(lease)
        return list(accounts.values())

    def _add_up(self, accounts: list[CardAccount]) -> list[CardAccount]:
        """Attribute the reading to new accounts, and keep them until the node changes."""
        tolerance = self.record.info.foreign_tolerance
        for account in accounts:
            uuid = account.card.uuid
            account.add_up(self._grant_of, tolerance, self.baselines[uuid], self.assumed_use.get(uuid))
            if account.card.integrated:
                account.ram_bytes = self.held()[1]
        self._accounts, self._summary = accounts, None
        self._freeing = any(account.use.freeing for account in accounts)
        return accounts

    def _update_baselines(self, accounts: list[CardAccount]) -> None:
        now, tolerance = self._clock(), self.record.info.foreign_tolerance
        for account in accounts:
            card = account.card
            if card.used_bytes is None and not card.healthy:  # it gave no reading, which says nothing new
                continue
            measured = measured_grants(card, self._grant_of)
            unmeasured = bool(account.lent) or not all(measured.get(grant) for grant, _ in account.granted)
            self.baselines[card.uuid].update(card, account.granted, unmeasured, now, tolerance)

    def _invalidate_capacities(self) -> None:
        self._capacities.clear()
        self.forecasts.clear()
        for watcher in self.watchers:
            watcher()

    def _slices(self, drained: bool) -> tuple[list[CardCapacity], list[Partitioner]]:
        working = [account for account in self.accounts() if account.card.healthy]
        return _slices(working, self.record.info.foreign_tolerance, self.guests, drained)

    def _free(self) -> list[object]:
        """Return all that the capacity depends on in the accounts."""
        accounts = self.accounts()
        self._summary = self._summary or [
            (
                identity(a.card),
                a.card.healthy,
                a.card.cut_problem,
                a.use.foreign_bytes,
                a.use.excess_bytes,
                a.use.disturbed,
                a.use.desktop_bytes,
                a.use.freeing,
                a.card.exclusive and a.use.foreign_context,
                a.card.exclusive,
                a.held_instances,
                a.foreign_instances,
            )
            for a in accounts
        ]
        return self._summary


def _slices(
    accounts: list[CardAccount], tolerance: int, guests: Sequence[Guest], drained: bool
) -> tuple[list[CardCapacity], list[Partitioner]]:
    cards = [capacity for account in accounts for capacity in card_capacities(account, tolerance, drained)]
    return cards, [each for account in accounts if (each := partitioner_of(account, guests, drained))]


def identity(card: Card) -> tuple[object, ...]:
    """Return what is worth storing of a card. The rest is read anew within seconds."""
    return (
        card.uuid,
        card.index,
        card.model,
        card.memory_bytes,
        card.mig_mode,
        card.instances,
        card.mig_profiles,
        card.cuts,
        card.for_guests,
        card.vgpu_types,
        card.vgpus,
        card.functions,
        card.nvlink_peers,
        card.compute_mode,
        card.integrated,
        card.vendor,
    )
