"""These functions start a task on a new grant, and prefill grants with further short tasks."""

from __future__ import annotations

from collections.abc import Sequence

from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Attempt, Exit, Placement, Rank, Task
from hirsel.model.units import MIB
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.state.orders import order_start
from hirsel.scheduling.state.pool_state import OpenJob, PoolState, PoolView

PREFILL_SECONDS = 0.06
"""This much work is queued at a keeper, so that short tasks need not wait for the controller."""
MAX_PREFILL = 64
MAX_PREFILL_BYTES = MIB // 2
"""The commands of the separate jobs on one grant total at most this, since each is an order of its own."""


def start(state: PoolState, entry: OpenJob, places: Sequence[Placement], backfilled: bool = False) -> None:
    job = entry.job
    grant = Allocation(state.last_ticket + 1, job, "granted", places, job.spec.needs, state.now)
    grant.backfilled = backfilled
    state.ledger.add(grant)
    if kind := state.short_jobs.like(job):
        kind.grants.add(grant)
    job.nodes.update(place.node for place in places)
    order_start(state, job, [_new_attempt(state, entry, grant, ahead=False)])
    state.save_job(entry)


def prefill(state: PoolState, entry: OpenJob) -> None:
    if entry.job.spec.array is None:
        _prefill_separate_job(state, entry)
    else:
        _prefill_array(state, entry)


def is_prefilled_job(state: PoolView, task: Task) -> bool:
    """Return whether this is a separate job that waits at a keeper. To its user it is still queued."""
    return task.attempt.ahead and task.state == "queued" and state.jobs[task.job].job.spec.array is None


def _prefill_separate_job(state: PoolState, entry: OpenJob) -> None:
    job = entry.job
    if not entry.wants_places or (kind := state.short_jobs.like(job)) is None:
        return
    for grant in sorted(kind.grants, key=lambda grant: (len(grant.tickets), grant.id)):
        if len(grant.tickets) > _depth(kind.pace):
            return
        if not grant.tickets or grant.holder.spec != job.spec:
            continue
        sent = sum(state.jobs[state.tickets[ticket].job].command_bytes for ticket in grant.tickets)
        if sent + entry.command_bytes <= MAX_PREFILL_BYTES and _can_prefill(state, grant, job.spec.needs):
            job.nodes.add(grant.places[0].node)
            order_start(state, job, [_new_attempt(state, entry, grant, ahead=True)])
            state.save_job(entry)
            return


def _depth(pace: float) -> int:
    return min(MAX_PREFILL, int(PREFILL_SECONDS / max(pace, 1e-4)))


def _prefill_array(state: PoolState, entry: OpenJob) -> None:
    spec = entry.job.spec
    # After a crash nobody knows whether a prefilled task had begun, which --no-requeue cannot bear.
    if entry.pace is None or not spec.requeue or not entry.has_tasks_to_give:
        return
    if spec.max_parallel is not None and len(entry.grants) > spec.max_parallel:
        return
    waiting_per_grant = (entry.job.unfinished - len(entry.live)) // max(1, len(entry.grants))
    depth = min(_depth(entry.pace), waiting_per_grant)
    for grant in entry.grants.values():
        if len(grant.tickets) > (depth + 1) // 2 or not _can_prefill(state, grant, spec.needs):
            continue
        tasks: list[Task] = []
        while len(grant.tickets) <= depth and entry.has_tasks_to_give:
            tasks.append(_new_attempt(state, entry, grant, ahead=True))
        if tasks:
            order_start(state, entry.job, tasks)
            state.save_job(entry)


def _can_prefill(state: PoolState, grant: JobAllocation, needs: ResourceRequest) -> bool:
    if grant.needs != needs or needs.widest > 1 or needs.each_node:
        return False
    node, leases = state.nodes[grant.places[0].node], grant.places[0].leases
    if node.obstacle or (needs.gpu and not leases):
        return False
    if not state.calendar.allows(grant.holder.spec, grant.places, state.now):
        return False
    capacity = node.free()
    if capacity.millicpus < 0 or capacity.memory_bytes < 0:  # the node has come back with less to offer
        return False
    return not leases or node.sound_slices().issuperset(lease.uuid for lease in leases)


def _new_attempt(state: PoolState, entry: OpenJob, grant: JobAllocation, ahead: bool) -> Task:
    job = entry.job
    if (task := entry.take_again(grant.places[0].node)) is None:
        task = Task(job=job.id, index=job.fresh[0][0])
        array_indices.remove(job.fresh, task.index)
    state.last_ticket += 1
    attempt = Attempt(
        number=len(task.attempts) + 1,
        ticket=state.last_ticket,
        grant=grant.id,
        ranks=[Rank(place=place, keeper=state.nodes[place.node].keeper or "") for place in grant.places],
        ahead=ahead,
        released=len(grant.places) == 1 or job.spec.launcher,
    )
    for rank in attempt.ranks[1:] if job.spec.launcher else ():
        rank.vacant, rank.exit = True, Exit(at=state.now, code=0)
    task.attempts.append(attempt)
    state.track(entry, task, grant)
    state.save_task(task)
    return task
