"""These rules decide the order of the queue, and which job may preempt which."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hirsel.model.errors import Conflict
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Job
from hirsel.scheduling.policy.quotas import charges_of, is_beyond, least_load, passed_by
from hirsel.scheduling.resources.allocation import JobAllocation, Load
from hirsel.scheduling.state.fair_share import total
from hirsel.scheduling.state.pool_state import OpenJob, PoolState
from hirsel.scheduling.state.queue import due_at, pool_priority


class PreemptionClass(NamedTuple):
    """A job's urgency, the lowest first. Only a lower class evicts, so evictions never go in circles."""

    beyond_quota: bool
    priority: int
    preemptible: bool


PriorityKey = tuple[PreemptionClass, float, int, float, int]


def preemption_class_of(job: Job, beyond_quota: bool) -> PreemptionClass:
    return PreemptionClass(beyond_quota, -pool_priority(job.spec), job.spec.preemptible)


def priority_key(state: PoolState, job: Job, known_beyond: bool, is_head: bool) -> PriorityKey:
    """Order by preemption class, then fair share, then the user's own priorities, and then `due_at`."""
    user = state.user(job.user)
    beyond = job.spec.preemptible and (known_beyond or is_beyond(state, job, least_load(job.spec.needs)))
    due = job.submitted_at if is_head else due_at(job)
    return preemption_class_of(job, beyond), user.weight(state.now), -job.spec.priority, due, job.id


def refuse_unfair_update(state: PoolState, entry: OpenJob, new: JobSpec) -> None:
    """Refuse an update that breaks the terms on which a running job was started."""
    job, grants = entry.job, entry.grants.values()
    pinned = total(*(x.load for x in grants if job.spec.preemptible and not new.preemptible))
    if part := passed_by(state, job.user, pinned):
        raise Conflict(f"job {job.id} would then pass {part}")
    longest = (new.time_limit or math.inf) + new.grace
    for hold in state.plan.holds:
        if hold.start is not None and any(
            x.backfilled
            and (x.id in hold.leaving or x.id > hold.id)
            and not x.by_node.keys().isdisjoint(hold.by_node)
            and (x.end or math.inf) <= hold.start < (x.start or 0.0) + longest
            for x in grants
        ):
            raise Conflict(
                f"job {job.id} started early because it would not delay job {hold.job}, "
                "and then it would; an administrator can extend it"
            )


def evictable(state: PoolState) -> Iterator[tuple[PreemptionClass, JobAllocation]]:
    """Yield the preemptible grants. Of a user's or a group's, the newest count as beyond the quota."""
    counted: dict[str, Load] = {}
    for _, grant in sorted(state.ledger.preemptible.items()):
        job, beyond = grant.holder, False
        for each in charges_of(state, job.user):
            held = counted.setdefault(each.name, total(each.holder.non_preemptible))
            beyond = beyond or each.excess(held, grant.load) is not None
            held.add(grant.load)
        yield preemption_class_of(job, beyond), grant


def outranks(job: Job, preemption_class: PreemptionClass, other: Job, theirs: PreemptionClass) -> bool:
    if preemption_class == theirs and job.user == other.user:
        return job.spec.priority > other.spec.priority
    return preemption_class < theirs
