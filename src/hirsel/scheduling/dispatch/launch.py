"""These functions start a task on a new grant, and prefill an array's grants with further short tasks."""

from __future__ import annotations

from collections.abc import Sequence

from hirsel.model.batch.hostlists import sort_key
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Attempt, Exit, Placement, Rank, Task
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.state.orders import order_start
from hirsel.scheduling.state.pool_state import OpenJob, PoolState

PREFILL_SECONDS = 0.06
"""This much work is queued at a keeper, so that short tasks need not wait for the controller."""
MAX_PREFILL = 64


def start(state: PoolState, entry: OpenJob, places: Sequence[Placement], backfilled: bool = False) -> None:
    job = entry.job
    if job.spec.batch:
        places = _one_on_each_node(state, places)
    grant = Allocation(state.last_ticket + 1, job, "granted", places, job.spec.needs, state.now)
    grant.backfilled = backfilled
    state.ledger.add(grant)
    job.nodes.update(place.node for place in places)
    order_start(state, job, [_new_attempt(state, entry, grant, ahead=False)])
    state.save_job(entry)


def _one_on_each_node(state: PoolState, places: Sequence[Placement]) -> list[Placement]:
    """Join a batch job's placements on each node into one. As in Slurm, the first has the most tasks."""
    joined: dict[str, Placement] = {}
    for place in places:
        if earlier := joined.get(place.node):
            millicpus, memory = earlier.millicpus + place.millicpus, earlier.memory_bytes + place.memory_bytes
            place = Placement(place.node, millicpus, memory, earlier.leases + place.leases)
        joined[place.node] = place
    return sorted(
        joined.values(), key=lambda place: (-place.millicpus, sort_key(state.nodes[place.node].name))
    )


def prefill(state: PoolState, entry: OpenJob) -> None:
    spec = entry.job.spec
    # After a crash nobody knows whether a prefilled task had begun, which --no-requeue cannot bear.
    if spec.array is None or entry.pace is None or not spec.requeue or not entry.has_tasks_to_give:
        return
    if entry.next_share and entry.next_share.large_task is not None:
        return
    if spec.max_parallel is not None and len(entry.grants) > spec.max_parallel:
        return
    waiting_per_grant = (entry.job.unfinished - len(entry.live)) // max(1, len(entry.grants))
    depth = min(MAX_PREFILL, int(PREFILL_SECONDS / max(entry.pace, 1e-4)), waiting_per_grant)
    for grant in entry.grants.values():
        if len(grant.tickets) > (depth + 1) // 2 or not _can_prefill(state, grant, spec.needs):
            continue
        tasks: list[Task] = []
        while len(grant.tickets) <= depth and entry.has_tasks_to_give and not entry.awaits_resizing:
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
        share_reason=entry.next_share.reason if entry.next_share else None,
    )
    for rank in attempt.ranks[1:] if job.spec.launcher else ():
        rank.vacant, rank.exit = True, Exit(at=state.now, code=0)
    task.attempts.append(attempt)
    state.track(entry, task, grant)
    state.save_task(task)
    return task
