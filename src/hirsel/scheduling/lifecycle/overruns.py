"""This module compares ranks' use of cards with their shares, and stops those that stay over them."""

from __future__ import annotations

from collections.abc import Sequence

from hirsel.model.gpus.cards import NOT_ENFORCED
from hirsel.model.gpus.memory_caps import limit_bytes
from hirsel.model.records import Attempt, DeviceAssignment, StopRequest, Task
from hirsel.model.units import format_apart
from hirsel.scheduling.resources.card_usage import CardAccount
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.utilization import utilization_of
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import PoolState

SAVE_EVERY = 60
"""A running attempt's mean utilisation is saved once in this many readings."""
_UNATTRIBUTED_SECONDS = 1.0
"""A process that starts or ends during a reading has no owner in it, which is not worth a warning."""


def watch(state: PoolState, node: NodeLedger) -> None:
    if not node.holdings or not node.record.cards:
        return
    accounts = {account.card.uuid: account for account in node.accounts()}
    used: dict[tuple[int, int], dict[str, int]] = {}
    for card in node.record.cards:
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
                where = f"card {accounts[uuid].card.index} on {node.name}"
                warn(state, task, f"{at} {uuid}", f"{_who(task, at)} uses {where}, which it was not given")
            # All that a launcher starts counts as its own rank, which so answers for every slice on its node.
            answers_for = local.values() if attempt.ranks[-1].vacant else [rank]
            leases = [lease for each in answers_for for lease in each.place.leases]
            for uuid in dict.fromkeys(lease.card_uuid for lease in leases):
                if account := accounts.get(uuid):
                    own = [lease for lease in leases if lease.card_uuid == uuid]
                    _sample(state, task, utilization_of(account, own[0], attempt))
                    if own[0].kind == "share":
                        _check_attribution(state, node, task, account)
                        _check_share(state, node, task, at, account, own, by_card.get(uuid, 0))


def _sample(state: PoolState, task: Task, utilization: int | None) -> None:
    if utilization is not None:
        task.attempt.utilization_sum += utilization
        task.attempt.utilization_samples += 1
        if task.attempt.utilization_samples % SAVE_EVERY == 0:
            state.save_task(task)


def _check_attribution(state: PoolState, node: NodeLedger, task: Task, account: CardAccount) -> None:
    """Warn a job whose use of its share cannot be measured, until a reading does measure it."""
    attempt, card = task.attempt, account.card
    if not (account.use.unattributed or attempt.warnings or state.usage.suspect_since.get(attempt.ticket)):
        return
    since, subject = state.usage.suspect_since.setdefault(attempt.ticket, {}), f"{card.uuid} unattributed"
    if (why := account.use.unattributed.get(attempt.grant)) is None:
        since.pop(subject, None)
        measured = any(each.ticket == attempt.ticket for each in card.processes)
        if measured and subject in attempt.warnings:
            del attempt.warnings[subject]
            state.save_task(task)
    elif state.now - since.setdefault(subject, state.now) >= _UNATTRIBUTED_SECONDS:
        warn(state, task, subject, f"{NOT_ENFORCED} on card {card.index} on {node.name}: {why}")


def why_unattributed(attempt: Attempt) -> str | None:
    """Return the cause that the attempt has been warned of, if its use of a share cannot be measured."""
    texts = (text for subject, text in attempt.warnings.items() if subject.endswith(" unattributed"))
    return next((text.partition(": ")[2] for text in texts), None)


def _check_share(
    state: PoolState,
    node: NodeLedger,
    task: Task,
    at: int,
    account: CardAccount,
    shares: Sequence[DeviceAssignment],
    used: int,
) -> None:
    attempt, card, info = task.attempt, account.card, node.record.info
    if used <= shares[0].memory_bytes and not state.usage.suspect_since.get(attempt.ticket):
        return
    since, key = state.usage.suspect_since.setdefault(attempt.ticket, {}), f"{card.uuid} overrun by {at}"
    gang = len(attempt.ranks) > 1 or len(attempt.ranks[at].place.leases) > 1
    if used <= sum(limit_bytes(share.memory_bytes, card.total_bytes, gang) for share in shares):
        since.pop(key, None)
        return
    if state.now - since.setdefault(key, state.now) < info.overrun_after:
        return
    peak = task.attempt.ranks[at].peak_gpu_bytes or used
    most, size = format_apart(peak, sum(share.memory_bytes for share in shares))
    reason = f"{_who(task, at)} stayed over its GPU share: its peak was {most}, and its share is {size}"
    if info.stops_overruns:
        order_stop(state, task, StopRequest("overrun", reason, state.jobs[task.job].job.spec.grace))
    else:
        warn(state, task, f"{at} overrun", reason)


def _who(task: Task, rank: int) -> str:
    return f"rank {rank}" if len(task.attempt.ranks) > 1 else "it"


def warn(state: PoolState, task: Task, subject: str, text: str) -> None:
    if task.attempt.warnings.get(subject) != text:
        task.attempt.warnings[subject] = text
        state.save_task(task)
