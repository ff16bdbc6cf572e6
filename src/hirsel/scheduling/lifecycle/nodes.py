"""These handlers follow nodes as they join and leave. Two attempts of one job never run at once.

A keeper freezes its ranks when it has had no word from the controller for `freeze_after`. So the
controller may write them off once it has itself been listening in vain for longer than that.
"""

from __future__ import annotations

from msgspec.structs import replace

from hirsel.model.errors import Conflict
from hirsel.model.messages import Ended, Retime, Returned, Started, Stop
from hirsel.model.records import Exit, Node, StopRequest, Task
from hirsel.model.text import counted, first_of
from hirsel.scheduling.dispatch.pool_deadline import stop_what_is_due
from hirsel.scheduling.leases.adoption import adopt_leases
from hirsel.scheduling.leases.transitions import forget_leases, order_leases
from hirsel.scheduling.lifecycle import adoption, avoidance
from hirsel.scheduling.lifecycle.completion import take_back
from hirsel.scheduling.lifecycle.idle_usage import store_if_due
from hirsel.scheduling.lifecycle.maintenance import forget_drain
from hirsel.scheduling.lifecycle.rank_reports import end_rank, on_reading, on_reports
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import order_go, order_start
from hirsel.scheduling.state.pool_state import PoolState


def margin(freeze_after: float) -> float:
    """Return the seconds to allow for clocks that run at different rates, and for a slow keeper."""
    return 3.0 + freeze_after * 0.05


def check_name(state: PoolState, node: str, name: str) -> None:
    if any(other.name == name and other.id != node for other in state.members()):
        raise Conflict(
            f"the name {name} is taken by another node; choose one with --name, "
            f"or free it with `hirsel node remove {name}`"
        )


def on_joined(state: PoolState, event: events.Joined) -> None:
    hello = event.hello
    info = hello.info
    check_name(state, info.id, info.name)
    node = state.nodes.get(info.id) or state.ledger.add_node(Node(info=info))
    node.record.removed = False  # a removed node gets this far only with a new certificate
    # A shorter time holds only once the keeper has heard of it, which a running rank's may not have.
    before = node.record.freeze_after if hello.tickets else 0.0
    node.record.freeze_after = max(before, event.freeze_after)
    node.record.info, node.record.dead, node.record.stopped = info, False, False
    node.keeper, node.lost_for, node.record.left_at = hello.keeper, 0.0, None
    state.save_node(node)

    known = node.reported = set(hello.tickets)
    if (event.unknown or event.leases) and not node.record.cards:
        on_reading(state, node, replace(hello.reading, loans=()))
    adopt_leases(state, node, event)
    adoption.catch_up(state, node, event)
    current = {task.attempt.ticket for task in state.tasks_on(node) if _open_ranks(task, node)}
    node.clearing = known - current - {attempt.ticket for attempt in node.unknown_running()}
    for ticket in sorted(node.clearing):
        state.order(node.id, Stop(ticket, StopRequest("fault", "it was requeued while its node was lost")))
    ended = {(report.ticket, report.rank) for report in hello.reports if isinstance(report, Ended)}
    running = {(report.ticket, report.rank) for report in hello.reports if isinstance(report, Started)}
    node.dying = {key for key in running - ended if key[0] in node.clearing}
    on_reading(state, node, hello.reading)  # first, as a card's health decides whose fault an exit is
    if node.loans or hello.reading.loans:
        order_leases(state, node)
    on_reports(state, node, hello.reports)
    for task in state.tasks_on(node):
        adoption.stop_if_half_started(state, task)
        if task.attempt.ticket in known:
            _repeat_orders(state, node, task)
        elif _open_ranks(task, node):
            _account_for(state, node, task, hello.same_boot)


def on_reported(state: PoolState, event: events.Reported) -> None:
    node = state.nodes[event.node]
    for report in event.reports if node.clearing else ():
        if isinstance(report, Started) and report.ticket in node.clearing:
            node.dying.add((report.ticket, report.rank))
        elif isinstance(report, Ended | Returned) and report.ticket in node.clearing:
            if isinstance(report, Ended):
                node.dying.discard((report.ticket, report.rank))
            if all(ticket != report.ticket for ticket, _ in node.dying):
                node.clearing.discard(report.ticket)
                node.invalidate()
    if node.unknown:
        adoption.follow(state, node, event.reports)
    on_reports(state, node, event.reports)


def _repeat_orders(state: PoolState, node: NodeLedger, task: Task) -> None:
    attempt, spec = task.attempt, state.jobs[task.job].job.spec
    if attempt.halt:
        state.order(node.id, Stop(attempt.ticket, attempt.halt))
        return
    state.order(node.id, Retime(attempt.ticket, spec.time_limit, spec.grace))
    if attempt.released and len(attempt.ranks) > 1 and not spec.launcher:
        order_go(state, attempt, only=node.id)


def _account_for(state: PoolState, node: NodeLedger, task: Task, same_boot: bool) -> None:
    """Deal with ranks that the keeper was told to run, but knows nothing of."""
    attempt = task.attempt
    ranks = _open_ranks(task, node)
    unheard = all(attempt.ranks[at].keeper == node.keeper and attempt.ranks[at].pid is None for at in ranks)
    if not unheard:
        reason = f"node {node.name} restarted, or its keeper did"
        _end_ranks(state, node, task, StopRequest("fault", reason, keeper_lost=same_boot))
    elif len(attempt.ranks) == 1 or attempt.ranks[-1].vacant:
        take_back(state, task)
    elif attempt.halt:
        _end_ranks(state, node, task, attempt.halt)
    else:
        order_start(state, state.jobs[task.job].job, [task], only=node.id)


def _open_ranks(task: Task, node: NodeLedger) -> list[int]:
    return [at for at, rank in enumerate(task.attempt.ranks) if rank.place.node == node.id and not rank.exit]


def _end_ranks(state: PoolState, node: NodeLedger, task: Task, halt: StopRequest) -> None:
    for at in _open_ranks(task, node):
        end_rank(state, task, at, Exit(at=state.now, halt=halt))


def on_left(state: PoolState, event: events.Left) -> None:
    node = state.nodes[event.node]
    node.keeper, node.lost_for, node.record.left_at = None, 0.0, state.now - event.silent_for
    state.ledger.stop_awaiting(node.id, state.ledger.preparations)
    for task in state.tasks_on(node):
        if not task.attempt.released:  # its ranks cannot have started, so there is nothing to wait for
            _end_ranks(state, node, task, StopRequest("fault", f"node {node.name} was lost"))
    if node.leaving:
        node.record.stopped = True
    state.save_node(node)
    if node.leaving and not node.holdings:  # it said goodbye, so --each-node need not wait for it
        _write_off(state, node, f"node {node.name} was stopped", frozen_only=True)


def on_ticked(state: PoolState, event: events.Ticked) -> None:
    stop_what_is_due(state)
    store_if_due(state)
    avoidance.expire(state)
    for node in state.members():
        if node.keeper is not None or node.record.info.local:
            continue
        node.lost_for = 0.0 if event.elapsed is None else node.lost_for + event.elapsed
        if node.lost_for > node.record.freeze_after + margin(node.record.freeze_after):
            _write_off(state, node, f"node {node.name} was lost", frozen_only=True)


def on_declared_dead(state: PoolState, event: events.DeclaredDead) -> None:
    node = state.nodes[event.node]
    if node.keeper is not None:
        raise Conflict(f"node {node.name} is answering; to empty it, use `hirsel node drain {node.name}`")
    _write_off(state, node, f"node {node.name} was declared dead", frozen_only=False)


def on_allocation_ended(state: PoolState, event: events.AllocationEnded) -> None:
    for node in state.members():
        if node.keeper is None:
            for task in state.tasks_on(node):
                _end_ranks(state, node, task, StopRequest("fault", "its allocation ended", planned=True))
            forget_leases(state, node)
            node.record.dead = node.record.removed = True
            forget_drain(state, node)


def _write_off(state: PoolState, node: NodeLedger, reason: str, frozen_only: bool) -> None:
    if not node.record.dead:
        node.record.dead, node.record.left_at = True, node.left_at
        state.save_node(node)
    for task in state.tasks_on(node):
        # A --no-requeue rank is never frozen, so it may well be running still. A restored job is held, so
        # nothing is gained by ending it before its node has found the controller.
        job = state.jobs[task.job].job
        if (job.spec.requeue and not job.restored) or not task.attempt.released or not frozen_only:
            _end_ranks(state, node, task, StopRequest("fault", reason))


def check_removable(state: PoolState, node: NodeLedger) -> None:
    name = node.name
    if node.record.info.local:
        raise Conflict(f"the controller runs on {name}; to keep jobs off it, use `hirsel node drain {name}`")
    if jobs := {task.job for task in state.tasks_on(node) if _open_ranks(task, node)}:
        advice = f"`hirsel node drain {name}` and wait" if node.keeper else f"`hirsel node dead {name}` first"
        listed = first_of(sorted(jobs))
        raise Conflict(f"node {name} still has ranks of {counted(len(jobs), 'job')} ({listed}); use {advice}")
    if node.loans and node.keeper:
        holders = first_of(sorted({external.who for external in node.loans.values()}))
        raise Conflict(f"node {name} still has leases, of {holders}; `hirsel release` ends them")


def on_removed(state: PoolState, event: events.Removed) -> None:
    node = state.nodes[event.node]
    check_removable(state, node)
    forget_leases(state, node)
    state.ledger.stop_awaiting(node.id, state.ledger.preparations)
    node.record.removed, node.keeper = True, None
    forget_drain(state, node)
