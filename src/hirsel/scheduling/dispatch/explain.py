"""Puts the result of the last pass into words. Nothing here changes the pool's state."""

from __future__ import annotations

from itertools import takewhile

from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import Condition, ResourceRequest
from hirsel.model.records import Job, Task
from hirsel.scheduling.dispatch.blockers import Blockers, blockers_of
from hirsel.scheduling.dispatch.pool_deadline import too_late, why_closed
from hirsel.scheduling.policy.closure_reasons import why_deferred, with_closures
from hirsel.scheduling.policy.offerings import held_by
from hirsel.scheduling.policy.pending_reasons import why_no_capacity
from hirsel.scheduling.policy.quotas import never_allowed
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.resources.keeper_revisions import why_kept_from
from hirsel.scheduling.resources.restriction import UNRESTRICTED, Restriction
from hirsel.scheduling.state.calendar import length_of
from hirsel.scheduling.state.orders import nodes_of
from hirsel.scheduling.state.pool_state import OpenJob, PoolState, PoolView

ReasonCache = dict[tuple[ResourceRequest, int, Restriction] | tuple[ResourceRequest, str], str]
"""Descriptions of shortages, by request, holds ahead and restriction, or for a quota by request and user.

They last until the next pass.
"""
BlockerCache = dict[tuple[ResourceRequest, Restriction], Blockers | None]
Asked = set[tuple[ResourceRequest, Restriction]]
"""The different requests whose blockers one listing has asked for so far."""
_MOST_ASKED = 20
"""Each takes up to some 60 forecasts over all nodes, while the controller does nothing else."""


def why_waiting(state: PoolState, entry: OpenJob, cache: ReasonCache) -> str:
    job, needs, plan = entry.job, entry.job.spec.needs, state.plan
    if reason := _why_not_tried(state, entry):
        return reason
    blocker = _limit_on(state, job)
    if isinstance(blocker, str):
        if (own := (needs, job.user)) not in cache:
            cache[own] = never_allowed(state, job.user, needs) or ""
        if cache[own]:
            return f"it can never start within {cache[own]}; make it smaller or --preemptible"
        return f"it would pass {blocker}; --preemptible lifts that"
    if stopping := _making_way(state, job.id):
        return f"waits for job {' and job '.join(map(str, stopping[:5]))} to stop and make way"
    if blocker and needs.gpu and (name := needs.gpu.offering):
        if blocker.spec.needs != needs:
            return f"job {blocker.id}, ahead of it, waits for the cap of {name}"
        cap = f"the offering {name} has a cap of {state.offerings[name].cap}"
        return "; ".join(filter(None, [cap, held_by(state, needs.gpu)]))
    ahead = list(takewhile(lambda hold: hold.job != job.id, plan.holds))
    # A pass tries only the first job of a class, which may be a little too long to end before a closure.
    first = state.jobs[state.queue.first_like(job) or job.id].job if state.calendar.has_closures else job
    restriction = state.calendar.restriction(length_of(first.spec), state.now)
    if (key := (needs, len(ahead), restriction)) not in cache:
        infos = (node.record.info for node in state.members() if is_wanted(node, needs))
        outdated = why_kept_from(infos, needs)
        full = why_no_capacity(state, needs, ahead) if state.candidates(needs) or not outdated else None
        if full and restriction is not UNRESTRICTED:
            full = with_closures(state, needs, restriction, full)
        cache[key] = "; ".join(filter(None, [full, outdated]))
    if first is not job and restriction is not state.calendar.restriction(length_of(job.spec), state.now):
        return f"it is behind job {first.id}, which asks for nearly the same: {cache[key]}"
    return cache[key]


def why_task_is_held(entry: OpenJob, index: int | None) -> str | None:
    """Say so if this task is held or waits by itself, or without an index, if every queued task does."""
    job = entry.job
    if index is None:
        task = None if entry.has_tasks_to_give else next(iter(entry.held.values()), None)
    else:
        task = entry.held.get(index)
    if task is None:
        return None
    if task.index not in job.held_tasks:
        return None if job.held or job.restored else _waits_for(task.unmet, False)
    if index is None:
        return f"its queued tasks are held; `hirsel resume {job.id}` lets them start"
    return f"it is held; `hirsel resume {job.id}.{index}` lets it start"


def _waits_for(unmet: tuple[Condition, ...], any_one: bool) -> str:
    more = f", {'or' if any_one else 'and'} for {len(unmet) - 1} more" if len(unmet) > 1 else ""
    return f"waits for job {Ref(unmet[0].job, unmet[0].task)} to {unmet[0].event}{more}"


def who_blocks(state: PoolState, entry: OpenJob, cache: BlockerCache, asked: Asked) -> Blockers | None:
    """Return the jobs whose end would make room for this one, if room is what it waits for.

    A listing passes the same `asked` for all its rows, and is told only of its first few different requests.
    """
    job, needs = entry.job, entry.job.spec.needs
    if _why_not_tried(state, entry) or _limit_on(state, job) or _making_way(state, job.id):
        return None
    key = needs, state.calendar.restriction(length_of(job.spec), state.now)
    if key not in asked and len(asked) >= _MOST_ASKED:
        return None
    asked.add(key)
    if key not in cache:
        cache[key] = blockers_of(state, *key)
    return cache[key]


def _limit_on(state: PoolState, job: Job) -> Job | str | None:
    """Return the part of a quota that the job waits for, or the job for which its offering's cap is kept."""
    quota = not job.spec.preemptible and state.plan.quota_blocked.get((job.user, job.spec.needs))
    return quota or state.plan.blocker_of(job)


def _why_not_tried(state: PoolState, entry: OpenJob) -> str | None:
    """Say what keeps a pass from looking for a placement for the job at all."""
    job = entry.job
    if obstacle := state.roster.obstacles.get(job.user):
        return obstacle
    if job.held and job.decisions and job.decisions.held:
        return "it is held by an administrator, and only an administrator can resume it"
    if job.restored:
        return (
            "it is held, as it may have run since the store was backed up; an administrator "
            f"lets it start with `hirsel resume {job.id}`, or all such with `hirsel resume --restored`"
        )
    if job.held:
        return f"it is held; `hirsel resume {job.id}` lets it start"
    if job.awaiting:
        first = min(job.awaiting)
        more = f", and for {len(job.awaiting) - 1} more" if len(job.awaiting) > 1 else ""
        return f"waits for job {first} to {'succeed' if first in job.spec.after else 'end'}{more}"
    if job.unmet:
        return _waits_for(job.unmet, job.spec.any_condition)
    if reason := why_deferred(state, job.spec) or why_closed(state) or too_late(state, job.spec):
        return reason
    if entry.preparing:
        return "its MIG instance is being made"
    if entry.next_share and entry.next_share.wait and entry.awaits_resizing:
        return entry.next_share.wait
    return f"at most {job.spec.max_parallel} of its tasks may run at once" if entry.throttled else None


def estimated_start(state: PoolView, job_id: int) -> float | None:
    """Return the latest that a waiting job should start, where time limits or an eviction tell."""
    start = next((hold.start for hold in state.plan.holds if hold.job == job_id), None)
    graces = [state.jobs[other].job.spec.grace for other in _making_way(state, job_id)]
    return None if start is None else start + max(graces, default=0.0)


def _making_way(state: PoolView, job_id: int) -> list[int]:
    """Return the jobs that are being stopped, if their allocations are all that this job waits for."""
    jobs = set()
    for hold in state.plan.holds:
        if hold.job == job_id and hold.start is not None and hold.start <= state.now:
            for node in hold.by_node:
                cards = {device.card_uuid for device in hold.devices_on(node)}
                for grant in state.nodes[node].holdings.values():
                    held = {device.card_uuid for device in grant.devices_on(node)}
                    if grant.id in hold.leaving and (not cards or not held or cards & held):
                        jobs.add(grant.job)
    return sorted(jobs)


def attempt_status(state: PoolView, task: Task) -> str | None:
    """Say whatever is unusual about a task that has an attempt under way."""
    attempt = task.attempt
    nodes = [state.nodes[node] for node in nodes_of(attempt)]
    notes = [f"it is being stopped: {attempt.halt.reason}"] if attempt.halt else []
    for node in nodes:
        if node.keeper is None:
            notes.append(f"node {node.name} is {node.state}")
            if node.record.dead and not state.jobs[task.job].job.spec.requeue:
                notes.append(f"if it is gone for good, use `hirsel node dead {node.name}`")
    if not notes and task.state == "queued":
        pulls = {state.nodes[rank.place.node].name: rank.pulling for rank in attempt.ranks if rank.pulling}
        notes += [f"node {name} {text}" for name, text in pulls.items()][:3]
    if not notes and task.state == "queued":
        notes.append(f"it is starting on {nodes[0].name}")
    return "; ".join(notes) or None
