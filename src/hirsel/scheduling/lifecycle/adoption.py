"""These handlers take in the attempts that nodes ran while the store was not looking.

An attempt of a job that the store knows is adopted, with its outcome if it has one. Any other is left to
finish, with its placements held. A gang is adopted once every node has reported its part.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.messages import Ended, Reading, Ready, Report, Returned, Started, Stop
from hirsel.model.records import Attempt, Exit, Job, Placement, Rank, StopRequest, Task
from hirsel.scheduling.lifecycle.completion import take_back
from hirsel.scheduling.lifecycle.rank_reports import end_rank, on_reports, script_ended
from hirsel.scheduling.resources.allocation import Allocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import OpenJob, PoolState

_LOST = StopRequest("fault", "its record was lost with the store")
_SUPERSEDED = StopRequest("fault", "a later attempt had begun before the store was restored")
_HALF_STARTED = StopRequest("fault", "only some of its ranks had started when the store was restored")
_LOST_PORT = 0
"""This stands for the port of an attempt that was released by a `Go` of which the store has no record."""

_Parts = list[tuple[NodeLedger, UnknownAttempt]]


def catch_up(state: PoolState, node: NodeLedger, event: events.Joined) -> None:
    """Apply a node's history, before its `Hello` is compared with the records."""
    for ticket in list(node.unknown):
        _forget(node, ticket)
    if not event.history and not event.unknown:
        return
    hello = event.hello
    unknown = {each.ticket: each for each in event.unknown if each.ticket not in state.tickets}
    recorded: list[Report] = []
    for report in (*event.history, *hello.reports):
        if not isinstance(report, Started | Ended):
            continue
        if report.ticket in unknown:
            unknown[report.ticket].note(report)
        elif task := state.tickets.get(report.ticket):
            recorded.append(report)
            if isinstance(report, Started) and not task.attempt.released:
                _mark_released(task.attempt)
    on_reports(state, node, recorded)
    # The part of a gang that waits for its `Go` is withdrawn, so it counts as one that was only ordered.
    live = set(hello.tickets) - {report.ticket for report in hello.reports if isinstance(report, Ready)}
    for ticket, attempt in sorted(unknown.items()):
        attempt.live = ticket in live
        awaited = attempt.of_open_job and attempt.order and attempt.order.ranks > 1
        if not (attempt.ran or awaited):
            continue
        node.unknown[ticket] = attempt
        if attempt.of_open_job and _adopt(state, attempt):
            continue
        _stop_holders(state, attempt, state.nodes.values() if 0 in attempt.ended else [node])
        if attempt.live:
            _hold(node, attempt, hello.reading)
        elif not awaited:
            del node.unknown[ticket]


def stop_if_half_started(state: PoolState, task: Task) -> None:
    """Stop a gang with a rank that still waits for its `Go`, if that order was lost with the store."""
    ranks = task.attempt.ranks
    if len(ranks) > 1 and ranks[0].port == _LOST_PORT and not ranks[-1].vacant:
        unstarted = (rank for rank in ranks if rank.pid is None and rank.exit is None)
        if any(state.nodes[rank.place.node].keeper for rank in unstarted):
            order_stop(state, task, replace(_HALF_STARTED, grace=state.jobs[task.job].job.spec.grace))


def follow(state: PoolState, node: NodeLedger, reports: Iterable[Report | Reading]) -> None:
    """Free what was held for the unknown attempts that have now ended."""
    for report in reports:
        if isinstance(report, Started | Ended | Returned) and (attempt := node.unknown.get(report.ticket)):
            if not attempt.live:
                continue
            if isinstance(report, Returned):
                _forget(node, report.ticket)
                continue
            attempt.note(report)
            if isinstance(report, Ended) and report.rank == 0:
                _stop_holders(state, attempt, state.nodes.values())
            if not attempt.running:
                _forget(node, report.ticket)
                if attempt.of_open_job:  # the other nodes of its gang may yet report
                    node.unknown[report.ticket], attempt.live = attempt, False


def on_unknown_ended(state: PoolState, event: events.UnknownEnded) -> None:
    for attempt in state.nodes[event.node].unknown_running():
        grace = event.grace if event.grace is not None else attempt.order.grace if attempt.order else 60.0
        state.order(event.node, Stop(attempt.ticket, StopRequest("cancel", event.reason, grace)))


def on_restored_resumed(state: PoolState, event: events.RestoredResumed) -> None:
    for entry in state.jobs.values():
        if entry.job.restored:
            entry.job.restored = False
            state.save_job(entry)


def _stop_holders(state: PoolState, attempt: UnknownAttempt, nodes: Iterable[NodeLedger]) -> None:
    """Stop a batch job's ranks on these nodes once its script has ended. They never end by themselves."""
    if not (attempt.order and attempt.order.batch and attempt.order.ranks > 1):
        return
    if 0 in attempt.ended:
        state.ended_scripts.add(attempt.ticket)
    for node in nodes if attempt.ticket in state.ended_scripts else ():
        if (part := node.unknown.get(attempt.ticket)) and part.live and 0 not in part.ended:
            state.order(node.id, Stop(attempt.ticket, script_ended(attempt.order.grace)))


def _hold(node: NodeLedger, attempt: UnknownAttempt, reading: Reading) -> None:
    cards = {card.uuid for card in reading.survey.cards}
    order, places = attempt.order, list(_places(node, attempt).values())
    if order and all(lease.card_uuid in cards for place in places for lease in place.leases):
        holder = Job(id=order.job, user=order.user or "", spec=JobSpec(name=order.name), submitted_at=0.0)
        attempt.allocation = Allocation(attempt.ticket, holder, "unknown", places)
        node.add(attempt.allocation)
    node.invalidate()


def _forget(node: NodeLedger, ticket: int) -> None:
    attempt = node.unknown.pop(ticket)
    if attempt.allocation:
        node.remove(attempt.allocation)
        attempt.allocation = None
    node.invalidate()


def _places(node: NodeLedger, attempt: UnknownAttempt) -> dict[int, Placement]:
    """Return its placements here. A node whose home was deleted has another id than it had then."""
    places = attempt.order.places if attempt.order else {}
    return {rank: replace(place, node=node.id) for rank, place in places.items()}


def _mark_released(attempt: Attempt) -> None:
    attempt.released = True
    for rank in attempt.ranks:
        rank.port = _LOST_PORT


def _adopt(state: PoolState, unknown: UnknownAttempt) -> bool:
    order, ticket = unknown.order, unknown.ticket
    assert order is not None
    parts = [(node, node.unknown[ticket]) for node in state.nodes.values() if ticket in node.unknown]
    ranks = {
        number: Rank(place=place, keeper=node.keeper or "")
        for node, part in parts
        for number, place in _places(node, part).items()
    }
    entry = state.jobs.get(order.job)
    if entry is None or len(ranks) < order.ranks or not any(part.ran for _, part in parts):
        return False
    if (task := _claim(state, entry, unknown)) is None:
        return False
    for node, _ in parts:
        _forget(node, ticket)
    _enter(state, entry, task, unknown, ranks)
    _replay(state, task, parts)
    return True


def _claim(state: PoolState, entry: OpenJob, unknown: UnknownAttempt) -> Task | None:
    """Take the attempt's task out of the queue, unless it has finished or has had a later attempt."""
    index, job = unknown.index, entry.job
    if (task := entry.live.get(index)) and task.attempt.ticket < unknown.ticket and not task.cancelling:
        _supersede(state, entry, task, unknown.number)
    queued = entry.held if index in entry.held else entry.again
    if queued and (task := queued.get(index)):
        later = any(attempt.ticket >= unknown.ticket for attempt in task.attempts)
        return None if later or len(task.attempts) >= unknown.number else queued.pop(index)
    if array_indices.contains(job.fresh, index):
        array_indices.remove(job.fresh, index)
        return Task(job=job.id, index=index)
    return None


def _supersede(state: PoolState, entry: OpenJob, task: Task, number: int) -> None:
    """End the attempt that the store takes for current, since the pool went on to attempt `number`."""
    attempt = task.attempt
    if attempt.number >= number:
        if all(rank.pid is None for rank in attempt.ranks):
            take_back(state, task)
        return
    for at, rank in enumerate(attempt.ranks):
        node = state.nodes[rank.place.node]
        if rank.exit is None and rank.keeper == node.keeper and attempt.ticket in node.reported:
            node.clearing.add(attempt.ticket)
            node.dying.add((attempt.ticket, at))
            state.order(node.id, Stop(attempt.ticket, _SUPERSEDED))
        rank.exit = rank.exit or Exit(at=state.now, halt=_SUPERSEDED)
    attempt.ended_at, attempt.reason, task.state = state.now, _SUPERSEDED.reason, "queued"
    state.untrack(entry, task)
    entry.queue_again(task)
    state.save_task(task)


def _enter(
    state: PoolState, entry: OpenJob, task: Task, unknown: UnknownAttempt, by_number: Mapping[int, Rank]
) -> None:
    order, job, ranks = unknown.order, entry.job, [by_number[number] for number in sorted(by_number)]
    assert order is not None
    while (number := len(task.attempts) + 1) < unknown.number:  # logs are named by their attempt's number
        lost = [replace(rank, exit=Exit(at=state.now, halt=_LOST)) for rank in ranks]
        task.attempts.append(
            Attempt(number=number, ticket=0, grant=0, ranks=lost, ended_at=state.now, reason=_LOST.reason)
        )
    for rank in ranks[1:] if job.spec.launcher else ():
        rank.vacant, rank.exit = True, Exit(at=state.now, code=0)
    task.attempts.append(Attempt(number=number, ticket=unknown.ticket, grant=order.grant, ranks=ranks))
    task.unmet = ()
    _mark_released(task.attempt)
    places = [rank.place for rank in ranks]
    if (grant := state.nodes[places[0].node].holdings.get(order.grant)) is None:
        began = min((report.at for report in unknown.started.values()), default=state.now)
        state.ledger.add(grant := Allocation(order.grant, job, "granted", places, start=began))
    state.track(entry, task, grant)
    job.nodes.update(place.node for place in places)
    state.save_task(task)
    state.save_job(entry)


def _replay(state: PoolState, task: Task, parts: _Parts) -> None:
    attempt = task.attempt
    for node, part in parts:
        on_reports(state, node, list(part.started.values()))
    for node, part in parts:
        on_reports(state, node, list(part.ended.values()))
    for node, part in parts:
        for number in () if part.live else _places(node, part):
            if attempt.ended_at is None and state.tickets.get(attempt.ticket) is task:
                end_rank(state, task, number, Exit(at=state.now, halt=_LOST))
