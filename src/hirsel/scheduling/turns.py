"""Whose turn it is, who is within their quota, and who may take whose place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.cards import Card
from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.records import Job, Place
from hirsel.model.spec import MILLION, WHOLE_CARD_OFFERING, JobSpec, Needs
from hirsel.model.text import quoted
from hirsel.scheduling import events
from hirsel.scheduling.queue import due_at, pool_priority
from hirsel.scheduling.rooms import allows
from hirsel.scheduling.state import Grant, OpenJob, PoolState
from hirsel.scheduling.users import Load, excess, total


class Standing(NamedTuple):
    """The lower is the more urgent. Only a lower one evicts, so jobs never evict each other in circles."""

    beyond_quota: bool
    priority: int
    preemptible: bool


Turn = tuple[Standing, float, int, float, int]


def standing_of(job: Job, beyond_quota: bool) -> Standing:
    return Standing(beyond_quota, -pool_priority(job.spec), job.spec.preemptible)


def turn_of(state: PoolState, job: Job) -> Turn:
    """By standing, then the user who has had least, then that user's own priorities, and then `due_at`."""
    user = state.user(job.user)
    beyond = job.spec.preemptible and (
        (job.user, job.spec.needs) in state.beyond or is_beyond(state, job, least_load(job.spec.needs))
    )
    due = job.submitted_at if job.id == state.called else due_at(job)
    return standing_of(job, beyond), user.weight(state.now), -job.spec.priority, due, job.id


def is_beyond(state: PoolState, job: Job, load: Load) -> bool:
    return excess(state.quota_of(job.user), state.user(job.user).held, load) is not None


def over_quota(state: PoolState, job: Job, load: Load, kept: Load | None = None) -> str | None:
    """The part of its user's quota that keeps the job from taking this. A preemptible job has none."""
    firm = state.user(job.user).firm
    return (
        None
        if job.spec.preemptible
        else excess(state.quota_of(job.user), total(firm, kept) if kept else firm, load)
    )


def on_larger_cards(state: PoolState, needs: Needs, places: list[Place]) -> Needs | None:
    """The same size is a smaller part of a larger card, and so of a quota."""
    if needs.gpu is None or needs.gpu.memory_bytes is None or not places[0].leases:
        return None
    used = {lease.card_uuid for place in places for lease in place.leases}
    cards = _cards_for(state, needs)
    least = min((card.memory_bytes for card in cards if card.uuid in used), default=0)
    models = tuple(sorted({card.model for card in cards if card.memory_bytes > least}))
    narrowed = replace(needs, models=models)
    return narrowed if models and len(_cards_for(state, narrowed)) < len(cards) else None


def _cards_for(state: PoolState, needs: Needs) -> list[Card]:
    return [card for node in state.members() for card in node.record.cards if allows(needs, card)]


def least_load(needs: Needs) -> Load:
    """What a job takes wherever it runs. A size is a part of a card that is not known until it is placed."""
    if (gpu := needs.gpu) is None or needs.gpu_optional:
        return Load()
    slices, names = needs.ranks * gpu.cards, Counter({gpu.offering: needs.ranks} if gpu.offering else {})
    if gpu.whole or gpu.profile:
        names[gpu.profile or WHOLE_CARD_OFFERING] += slices
    return Load(slices * (1000 if gpu.whole else max(1, (gpu.millionths or 0) * 1000 // MILLION)), 0, names)


def refuse_beyond_quota(state: PoolState, user: str, spec: JobSpec) -> None:
    if spec.preemptible or (quota := state.quota_of(user)) is None:
        return
    needs = (
        replace(spec.needs, ranks=len(state.candidates(spec.needs))) if spec.needs.each_node else spec.needs
    )
    load, gpu = least_load(needs), needs.gpu
    if load.millicards and gpu and gpu.memory_bytes:
        largest = max((card.memory_bytes for card in _cards_for(state, needs)), default=0)
        load.millicards *= max(1, 1000 * gpu.memory_bytes // largest) if largest else 1
    if part := excess(quota, Load(), load):
        raise BadRequest(
            f"the job needs more than the quota of {user}, which is {part}\n"
            "With --preemptible it may use idle GPUs beyond that."
        )


def refuse_unfair_update(state: PoolState, entry: OpenJob, new: JobSpec) -> None:
    """A running job must not keep, by an update, what it was given only because it would not keep it."""
    job, grants = entry.job, entry.grants.values()
    firmed = total(*(x.load for x in grants if job.spec.preemptible and not new.preemptible))
    if part := excess(state.quota_of(job.user), state.user(job.user).firm, firmed):
        raise Conflict(f"job {job.id} would then pass the quota of {job.user}, which is {part}")
    before, after = ((spec.time_limit or math.inf) + spec.grace for spec in (job.spec, new))
    for reservation in state.reservations:
        if reservation.start is not None and any(
            x.passing
            and (x.id in reservation.leaving or x.id > reservation.last_ticket)
            and any(place.node in reservation.places for place in x.places)
            and x.opened_at + before <= reservation.start < x.opened_at + after
            for x in grants
        ):
            raise Conflict(
                f"job {job.id} started early because it would not delay job {reservation.job}, "
                "and then it would; an administrator can extend it"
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
