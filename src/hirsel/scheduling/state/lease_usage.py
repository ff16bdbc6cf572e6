"""This module counts the GPU time of holders that are not jobs: guests, pods and other leases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from hirsel.model.external_leases import ExternalLease
from hirsel.model.pods import PodUse
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.fair_share import Tally, User, millicards_of

HOLDER_KINDS = ("guest", "pod", "kubernetes", "lease")
"""A holder's usage is kept under `KIND:NAME`, which is no user's name, since that cannot hold a colon."""


class LeaseUsage:
    """Charges each external lease to its holder, and what pods hold of Kubernetes' leases to those pods.

    The holders take no part in fair share or quotas.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._charged: dict[int, Counter[str]] = {}
        """By lease and holder, in thousandths of a card."""
        self._pods: dict[str, dict[str, Counter[str]]] = {}
        """By node, name of a lease, and pod: the bytes that the pod holds of that lease."""
        self.holders: dict[str, User] = {}

    def charge(self, node: NodeLedger, lease: ExternalLease) -> None:
        """Charge a lease from now on, in place of any earlier charge for it."""
        self.refund(lease)
        whole = sum(millicards_of(node, each) for each in lease.leases)
        pods = self._pods.get(node.id, {}).get(lease.name, Counter())
        size = max(1, pods.total(), sum(each.memory_bytes for each in lease.leases))
        parts = Counter({f"pod:{pod}": whole * held // size for pod, held in pods.items()})
        kind = "lease" if lease.kind == "other" else lease.kind
        parts[f"{kind}:{lease.holder}"] = whole - parts.total()
        self._charged[lease.id] = +parts
        self._take(+parts, 1)

    def refund(self, lease: ExternalLease) -> None:
        self._take(self._charged.pop(lease.id, {}), -1)

    def note_pods(self, node: NodeLedger, uses: Iterable[PodUse]) -> None:
        """Take in what the pods on a node hold now."""
        before, now = self._pods.get(node.id, {}), dict[str, Counter[str]]()
        for use in uses:
            for name in use.leases:
                now.setdefault(name, Counter())[use.pod] += use.memory_bytes // len(use.leases)
        self._pods[node.id] = now
        for lease in node.loans.values():
            if before.get(lease.name) != now.get(lease.name):
                self.charge(node, lease)

    def note_idle(
        self, node: NodeLedger, lease: ExternalLease, idle: DeviceAssignment, seconds: float
    ) -> None:
        """Count the time for which one slice of a lease has sat idle."""
        parts = self._charged[lease.id]
        for name, part in parts.items():
            self.holders[name].tally.idle += millicards_of(node, idle) / 1000 * seconds * part / parts.total()

    def take_tallies(self) -> Iterator[tuple[str, Tally]]:
        """Yield the usage that is not stored yet, and forget the holders that hold nothing any more."""
        for name, holder in list(self.holders.items()):
            holder.catch_up(self._clock())
            tally, holder.tally = holder.tally, Tally()
            if tally.leased or tally.idle:
                yield name, Tally(tally.leased, tally.idle)
            if not holder.held.millicards:
                del self.holders[name]

    def _take(self, parts: Mapping[str, int], sign: int) -> None:
        for name, millicards in parts.items():
            holder = self.holders.setdefault(name, User(half_life=1.0, at=self._clock()))
            holder.take(Load(millicards), False, self._clock(), sign)
