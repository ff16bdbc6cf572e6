"""Each reading is sampled for the users' usage, and for the rule on idle allocations."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hirsel.model.external_leases import ExternalLease
from hirsel.model.records import DeviceAssignment, StopRequest, Task, card_of
from hirsel.model.units import format_duration
from hirsel.scheduling.resources.baseline import may_be_display
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.utilization import is_idle
from hirsel.scheduling.state import events
from hirsel.scheduling.state.fair_share import Tally, millicards_of
from hirsel.scheduling.state.notices import note_trouble
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import PoolState, PoolView

UNKNOWN_USER = ""
_LONGEST_GAP = 30.0
_STORE_EVERY = 60.0
_NOTABLY_IDLE = 60.0


def sample(state: PoolState, node: NodeLedger) -> None:
    elapsed = max(0.0, min(state.now - state.usage.read_at.get(node.id, state.now), _LONGEST_GAP))
    state.usage.read_at[node.id] = state.now
    for account in node.accounts() if any(card.used_bytes for card in node.record.cards) else ():
        if not account.disturbed:
            continue
        unowned = (each for each in account.card.processes if each.ticket is None)
        foreign = [each for each in unowned if not may_be_display(each)]
        listed = sum(each.memory_bytes or 0 for each in foreign)
        if listed:
            part = min(account.foreign_bytes, listed) / listed / max(1, account.card.memory_bytes)
            for each in foreign:
                tally = state.user(each.user or UNKNOWN_USER).tally
                tally.outside += (each.memory_bytes or 0) * part * elapsed
    before = state.usage.idle_since.pop(node.id, {})
    if not (node.holdings or node.loans) or not node.record.cards:
        return
    accounts = {account.card.uuid: account for account in node.accounts()}
    unused = []
    for external, lease in _idle_leases(node):
        unused.append((external.name, lease.uuid))
        seconds = min(elapsed, abs(state.now - external.made_at))  # the clock may have gone back
        state.ledger.lease_usage.note_idle(node, external, lease, seconds)
    for task in state.tasks_on(node):
        attempt = task.attempt
        leases = [x for rank in attempt.ranks if rank.place.node == node.id for x in rank.place.leases]
        if attempt.started_at is None or not leases:
            continue
        known = [x for x in leases if x.card_uuid in accounts]
        idle = [x for x in known if is_idle(accounts[x.card_uuid], node.baselines[x.card_uuid], x, attempt)]
        if idle:
            unused += [(str(attempt.grant), lease.uuid) for lease in idle]
            tally = state.user(state.jobs[task.job].job.user).tally
            seconds = min(elapsed, max(0, state.now - attempt.started_at))
            tally.idle += sum(millicards_of(node, x) for x in idle) / 1000 * seconds
        if state.policy.idle_warn or state.policy.idle_end:
            _apply_rule(state, task, busy=len(idle) < len(leases) or elapsed >= _LONGEST_GAP)
    state.usage.idle_since[node.id] = {key: before.get(key, state.now) for key in unused}


def idle_seconds(state: PoolView, node: NodeLedger, holder: str, lease: DeviceAssignment) -> int | None:
    """Return how long a holder's slice has sat idle, if that is long enough to point out."""
    since = state.usage.idle_since.get(node.id, {}).get((holder, lease.uuid))
    if since is None or since > _notable_until(state, node):
        return None
    return round(state.usage.read_at[node.id] - since)


def idle_slices(state: PoolView, node: NodeLedger) -> list[tuple[str, str]]:
    """Return the holder and the device of each slice that has sat idle long enough to point out."""
    if not (slices := state.usage.idle_since.get(node.id)):
        return []
    latest = _notable_until(state, node)
    return [key for key, since in slices.items() if since <= latest]


def _notable_until(state: PoolView, node: NodeLedger) -> float:
    """Return the latest time at which a slice that is pointed out can have become idle."""
    least = min(_NOTABLY_IDLE, state.policy.idle_warn or _NOTABLY_IDLE)
    return -math.inf if node.keeper is None else state.usage.read_at[node.id] - least


def _idle_leases(node: NodeLedger) -> Iterator[tuple[ExternalLease, DeviceAssignment]]:
    """Yield idle leases. The pool cannot tell their processes, so it goes by the card or a stopped guest."""
    off = {guest.uuid for guest in node.guests if not guest.running}
    for external in node.loans.values():
        for lease in external.leases:
            card = card_of(lease, node.record.cards)
            unused = card and card.utilization == 0 and not card.for_guests
            if external.guest in off if external.guest else unused:
                yield external, lease


def _apply_rule(state: PoolState, task: Task, busy: bool) -> None:
    """Warn or stop an idle job.

    A gang is idle only while all its slices are, and a time with no readings counts as busy.
    """
    attempt, policy = task.attempt, state.policy
    if busy or attempt.ticket not in state.usage.busy_at:
        state.usage.busy_at[attempt.ticket] = state.now
        if attempt.warnings.pop("idle", None):
            state.save_task(task)
    idle_for = state.now - state.usage.busy_at[attempt.ticket]
    warn_after = policy.idle_warn or (policy.idle_end or 0) / 2
    if policy.idle_end and idle_for >= policy.idle_end and "idle" in attempt.warnings:
        reason = f"its GPU sat idle for {format_duration(policy.idle_end)}"
        order_stop(state, task, StopRequest("idle", reason, state.jobs[task.job].job.spec.grace))
    elif idle_for >= warn_after and "idle" not in attempt.warnings:
        fate = f", and it is ended after {format_duration(policy.idle_end)}" if policy.idle_end else ""
        attempt.warnings["idle"] = f"its GPU has sat idle for {format_duration(warn_after)}{fate}"
        note_trouble(state, task, "idle", attempt.warnings["idle"])
        state.save_task(task)


def store_if_due(state: PoolState) -> None:
    if abs(state.now - state.usage.tallied_at) >= _STORE_EVERY:
        on_tallied(state, events.Tallied())


def on_tallied(state: PoolState, event: events.Tallied) -> None:
    state.usage.tallied_at = state.now
    for name, user in state.users.items():
        user.catch_up(state.now)
        if user.tally != Tally():
            state.changes.usage.append((int(state.now // 3600), name, user.tally))
            user.tally = Tally()
    for name, tally in state.ledger.lease_usage.take_tallies():
        state.changes.usage.append((int(state.now // 3600), name, tally))


def on_pods_seen(state: PoolState, event: events.PodsSeen) -> None:
    state.ledger.lease_usage.note_pods(state.nodes[event.node], event.uses)
