"""Whose turn it is, who is within their quota, and who may take whose place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.records import Job
from hirsel.model.spec import MILLION, WHOLE_CARD_OFFERING, JobSpec, Needs
from hirsel.model.text import quoted
from hirsel.scheduling import events
from hirsel.scheduling.queue import pool_priority
from hirsel.scheduling.state import Grant, PoolState
from hirsel.scheduling.users import Load, excess, total


class Standing(NamedTuple):
    """The lower is the more urgent. Only a lower one evicts, so jobs never evict each other in circles."""

    beyond_quota: bool
    priority: int
    preemptible: bool


Turn = tuple[Standing, float, int, int]


def standing_of(job: Job, beyond_quota: bool) -> Standing:
    return Standing(beyond_quota, -pool_priority(job.spec), job.spec.preemptible)


def turn_of(state: PoolState, job: Job) -> Turn:
    """By standing, then the user who has had least, then that user's own priorities, and then age."""
    user = state.user(job.user)
    beyond = job.spec.preemptible and (
        (job.user, job.spec.needs) in state.beyond or is_beyond(state, job, least_load(job.spec.needs))
    )
    return standing_of(job, beyond), user.weight(state.now), -job.spec.priority, job.id


def is_beyond(state: PoolState, job: Job, load: Load) -> bool:
    return excess(state.quota_of(job.user), state.user(job.user).held, load) is not None


def over_quota(state: PoolState, job: Job, load: Load) -> str | None:
    """The part of its user's quota that keeps the job from taking this. A preemptible job has none."""
    return None if job.spec.preemptible else excess(state.quota_of(job.user), state.user(job.user).firm, load)


def least_load(needs: Needs) -> Load:
    """What a job takes wherever it runs. A size is a part of a card that is not known until it is placed."""
    if (gpu := needs.gpu) is None or needs.gpu_optional:
        return Load()
    slices, names = needs.ranks * gpu.cards, Counter({gpu.offering: needs.ranks} if gpu.offering else {})
    if gpu.whole or gpu.profile:
        names[gpu.profile or WHOLE_CARD_OFFERING] += slices
    return Load(slices * (1000 if gpu.whole else max(1, (gpu.millionths or 0) * 1000 // MILLION)), 0, names)


def refuse_beyond_quota(state: PoolState, user: str, spec: JobSpec) -> None:
    if not spec.preemptible and (part := excess(state.quota_of(user), Load(), least_load(spec.needs))):
        raise BadRequest(
            f"the job needs more than the quota of {user}, which is {part}\n"
            "With --preemptible it may use idle GPUs beyond that."
        )


def evictable(state: PoolState) -> Iterator[tuple[Standing, Job, Grant]]:
    """The running preemptible jobs. Those of a user's that began last are the ones beyond their quota."""
    counted: dict[str, Load] = {}
    for grant_id in sorted(state.preemptible):
        entry = state.jobs[state.preemptible[grant_id]]
        job, grant, beyond = entry.job, entry.grants[grant_id], False
        if quota := state.quota_of(job.user):
            held = counted.setdefault(job.user, total(state.user(job.user).firm))
            beyond = excess(quota, held, grant.load) is not None
            held.add(grant.load)
        yield standing_of(job, beyond), job, grant


def outranks(job: Job, standing: Standing, other: Job, theirs: Standing) -> bool:
    if standing == theirs and job.user == other.user:
        return job.spec.priority > other.spec.priority
    return standing < theirs


def on_rationed(state: PoolState, event: events.Rationed) -> None:
    before = state.quotas.get(event.user)
    if before and before.configured:
        raise Conflict(f"the config sets the quota of {event.user}; change it there, and restart the pool")
    if event.quota is not None:
        state.quotas[event.user] = event.quota
    elif state.quotas.pop(event.user, None) is None:
        raise NotFound(f"{quoted(event.user)} has no quota of their own")
    state.changes.quotas[event.user] = event.quota
    state.stirred = True
