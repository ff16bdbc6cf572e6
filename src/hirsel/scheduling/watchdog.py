"""Compares what ranks use of cards with what they hold, and stops those that stay over their share."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hirsel.model.cards import Card
from hirsel.model.records import Halt, Lease, Rank, Task
from hirsel.model.units import format_apart
from hirsel.scheduling.ledger import NodeLedger
from hirsel.scheduling.orders import order_stop
from hirsel.scheduling.state import PoolState

SAVE_EVERY = 60
"""Readings between saves of a running attempt's mean utilisation."""


def watch(state: PoolState, node: NodeLedger) -> None:
    if not node.holdings or not node.record.cards:
        return
    cards = {card.uuid: card for card in node.record.cards}
    used: dict[tuple[int, int], dict[str, int]] = {}
    for card in cards.values():
        for process in card.processes:
            if process.ticket is not None and process.rank is not None and process.memory_bytes is not None:
                by_card = used.setdefault((process.ticket, process.rank), {})
                by_card[card.uuid] = by_card.get(card.uuid, 0) + process.memory_bytes
    for task in state.tasks_on(node):
        attempt = task.attempt
        local = {at: rank for at, rank in enumerate(attempt.ranks) if rank.place.node == node.id}
        held = {lease.card_uuid for rank in local.values() for lease in rank.place.leases}
        for at, rank in local.items():
            if rank.pid is None or rank.exit is not None:
                continue
            by_card = used.get((attempt.ticket, at), {})
            if by_card and (most := max(by_card.values())) > (rank.peak_gpu_bytes or 0):
                rank.peak_gpu_bytes = most
                state.save_task(task)
            for uuid in by_card.keys() - held:
                where = f"card {cards[uuid].index} on {node.name}"
                _warn(state, task, f"{at} {uuid}", f"{_who(task, at)} uses {where}, which it was not given")
            for lease in _joined(local.values()) if attempt.ranks[-1].vacant else rank.place.leases:
                if lease.card_uuid in cards:
                    _sample(state, task, cards[lease.card_uuid])
                    _check_share(state, node, task, at, lease, by_card.get(lease.card_uuid, 0))


def _joined(ranks: Iterable[Rank]) -> list[Lease]:
    """All that a launcher starts counts as its own rank, which so answers for every slice on its node."""
    leases: dict[str, Lease] = {}
    for lease in (lease for rank in ranks for lease in rank.place.leases):
        before = leases[lease.uuid].memory_bytes if lease.uuid in leases else 0
        leases[lease.uuid] = replace(lease, memory_bytes=before + lease.memory_bytes)
    return list(leases.values())


def _sample(state: PoolState, task: Task, card: Card) -> None:
    if card.utilization is not None:
        task.attempt.utilization_sum += card.utilization
        task.attempt.utilization_samples += 1
        if task.attempt.utilization_samples % SAVE_EVERY == 0:
            state.save_task(task)


def _check_share(state: PoolState, node: NodeLedger, task: Task, at: int, lease: Lease, used: int) -> None:
    key, info = (task.attempt.ticket, at, lease.card_uuid), node.record.info
    if lease.kind != "share" or used <= lease.memory_bytes:
        state.over_since.pop(key, None)
        return
    if state.now - state.over_since.setdefault(key, state.now) < info.overrun_after:
        return
    peak = task.attempt.ranks[at].peak_gpu_bytes or used
    sizes = format_apart(peak, lease.memory_bytes)
    reason = (
        f"{_who(task, at)} stayed over its GPU share: its peak was {sizes[0]}, and its share is {sizes[1]}"
    )
    if info.stops_overruns:
        order_stop(state, task, Halt("overrun", reason, state.jobs[task.job].job.spec.grace))
    else:
        _warn(state, task, f"{at} overrun", reason)


def _who(task: Task, rank: int) -> str:
    return f"rank {rank}" if len(task.attempt.ranks) > 1 else "it"


def _warn(state: PoolState, task: Task, subject: str, text: str) -> None:
    if task.attempt.warnings.get(subject) != text:
        task.attempt.warnings[subject] = text
        state.save_task(task)
