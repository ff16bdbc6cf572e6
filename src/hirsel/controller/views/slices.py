"""These views show a card's slices: who holds each, how much of it they really use, and what is left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from hirsel.controller.views.jobs import View
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card
from hirsel.model.pods import PodUse
from hirsel.model.records import DeviceAssignment, card_of
from hirsel.scheduling.lifecycle.idle_usage import idle_seconds
from hirsel.scheduling.policy.offerings import taken_without_lease
from hirsel.scheduling.resources.card_usage import CardAccount, card_capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView, holder_id


def slices_by_card(state: PoolView, node: NodeLedger, pods: Sequence[PodUse]) -> dict[str, list[View]]:
    found: dict[str, list[View]] = {card.uuid: [] for card in node.record.cards}
    for uuid, view in (*_of_jobs(state, node), *lease_slices(state, node, pods), *_of_outsiders(node)):
        found[uuid].append(view)
    return found


def free_bytes(node: NodeLedger, account: CardAccount) -> int:
    """Return the bytes of the card that could still be given out."""
    card = account.card
    if node.obstacle or not card.healthy:
        return 0
    if card.undivided:
        return max(0, card_capacity(account, node.record.info.foreign_tolerance, drained=False).free_bytes)
    return node.free().free_on_cut_cards()[card.uuid]


def kept_for(state: PoolView, node: NodeLedger, card: Card) -> list[View]:
    """Return the waiting jobs whose backfill holds are on the card."""
    sizes: Counter[int] = Counter()
    for hold in state.plan.holds:
        if node.id in hold.by_node and hold.job in state.jobs:
            sizes[hold.job] += sum(
                x.memory_bytes for x in hold.devices_on(node.id) if x.card_uuid == card.uuid
            )
    jobs = ((state.jobs[id].job, size) for id, size in sizes.items() if size)
    return [{"job": str(x.id), "name": x.spec.name, "user": x.user, "memory_bytes": size} for x, size in jobs]


def kept_bytes(state: PoolView, node: NodeLedger, account: CardAccount) -> int:
    """Return the part of the card's free bytes that is kept for waiting jobs."""
    kept: int = sum(each["memory_bytes"] for each in kept_for(state, node, account.card))
    return kept and min(kept, free_bytes(node, account))


def _slice(lease: DeviceAssignment, holder: str, name: str, /, **known: object) -> View:
    unknown = dict.fromkeys(("used_bytes", "user", "job", "rank", "lease", "idle_seconds"))
    sizes = {"kind": lease.kind, "profile": lease.profile, "memory_bytes": lease.memory_bytes}
    return sizes | {"holder": holder, "name": name} | unknown | known


def _of_jobs(state: PoolView, node: NodeLedger) -> Iterator[tuple[str, View]]:
    accounts = {account.card.uuid: account for account in node.accounts()}
    for allocation in node.job_allocations():
        job, tickets = allocation.holder, allocation.tickets
        if (job.id not in state.jobs and allocation.state != "unknown") or not allocation.devices_on(node.id):
            continue
        grant = allocation.id if allocation.state == "granted" else None
        ref = holder_id(state, allocation)
        for rank, place in enumerate(allocation.places):
            for lease in place.leases if place.node == node.id else ():
                if account := accounts.get(lease.card_uuid):
                    measured = node.keeper and grant not in account.use.unattributed
                    view = _slice(lease, "job", job.spec.name, user=job.user, job=ref, rank=rank)
                    view["used_bytes"] = _used_by(account.card, tickets, rank) if measured else None
                    view["idle_seconds"] = idle_seconds(state, node, str(grant), lease)
                    yield lease.card_uuid, view


def _used_by(card: Card, tickets: set[int], rank: int) -> int | None:
    """Return the bytes that a rank uses, or `None` if some memory cannot be traced, as in a container."""
    own = [each.memory_bytes for each in card.processes if each.ticket in tickets and each.rank == rank]
    if own:
        return None if None in own else sum(filter(None, own))
    traced = all(each.user is not None or each.ticket is not None for each in card.processes)
    return 0 if card.used_bytes == 0 or (card.processes and traced) else None


def lease_slices(state: PoolView, node: NodeLedger, pods: Sequence[PodUse]) -> Iterator[tuple[str, View]]:
    """Yield the slices of guests, pods and other holders that are no jobs, each after its card's UUID."""
    kubernetes: dict[tuple[str, str | None], list[tuple[ExternalLease, DeviceAssignment]]] = {}
    for external in node.loans.values():
        for lease in external.leases:
            if (card := card_of(lease, node.record.cards)) is None:
                continue
            if external.kind == "kubernetes":
                kubernetes.setdefault((card.uuid, lease.profile), []).append((external, lease))
            else:
                idle = idle_seconds(state, node, external.name, lease)
                view = _slice(lease, external.kind, external.holder, lease=external.name, idle_seconds=idle)
                yield card.uuid, view
    for (uuid, _), held in kubernetes.items():  # a pod may have part of one lease, or several
        left = sum(lease.memory_bytes for _, lease in held)
        for pod in pods:
            its = [(external, lease) for external, lease in held if external.name in pod.leases]
            if pod.card_uuid == uuid and its and left:
                external, lease = its[0]
                size = min(pod.memory_bytes, left, sum(each.memory_bytes for _, each in its))
                left -= size
                # Its use is measured by card, so it cannot be told apart by profile.
                used = pod.used_bytes if len(its) >= len(pod.leases) else None
                view = _slice(lease, "pod", pod.pod, lease=external.name, used_bytes=used)
                idle = idle_seconds(state, node, external.name, lease)
                yield uuid, view | {"memory_bytes": size, "idle_seconds": idle}
        if left:
            taken = {name for pod in pods for name in pod.leases}
            external, lease = next((each for each in held if each[0].name not in taken), held[-1])
            name = "Kubernetes, with no pod"
            yield uuid, _slice(lease, "kubernetes", name, memory_bytes=left, lease=external.name)


def _of_outsiders(node: NodeLedger) -> Iterator[tuple[str, View]]:
    for card, device, vgpu_type, guest in taken_without_lease(node):
        if vgpu_type is None:
            lease = DeviceAssignment(device, card.uuid, "whole", card.memory_bytes)
        else:
            size = (kind := card.vgpu_type(vgpu_type)) and kind.memory_bytes
            lease = DeviceAssignment(device, card.uuid, "vgpu", size or 0, profile=vgpu_type)
        holder = ("guest", guest.name) if guest else ("other", "made outside the pool")
        yield card.uuid, _slice(lease, *holder)
