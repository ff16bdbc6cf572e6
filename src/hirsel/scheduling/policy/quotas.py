"""These functions say what a job counts for against its user's quota, and whether it is within it."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.gpus.cards import Card
from hirsel.model.jobs.spec import MILLION, WHOLE_CARD_OFFERING, JobSpec, ResourceRequest
from hirsel.model.records import Job, Placement
from hirsel.model.text import quoted
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.resources.capacity import allows
from hirsel.scheduling.state import events
from hirsel.scheduling.state.fair_share import excess, total
from hirsel.scheduling.state.pool_state import PoolState


def is_beyond(state: PoolState, job: Job, load: Load) -> bool:
    return excess(state.quota_of(job.user), state.user(job.user).held, load) is not None


def over_quota(state: PoolState, job: Job, load: Load, kept: Load | None = None) -> str | None:
    """Name the part of the user's quota that keeps the job from this load. A preemptible job has none."""
    if job.spec.preemptible or (quota := state.quota_of(job.user)) is None:
        return None
    return excess(quota, total(state.user(job.user).non_preemptible, kept or Load()), load)


def on_larger_cards(
    state: PoolState, needs: ResourceRequest, places: list[Placement]
) -> ResourceRequest | None:
    """Narrow a request to larger cards, on which the same size counts for less of a quota."""
    if needs.gpu is None or needs.gpu.memory_bytes is None or not places[0].leases:
        return None
    used = {lease.card_uuid for place in places for lease in place.leases}
    cards = _cards_for(state, needs)
    least = min((card.memory_bytes for card in cards if card.uuid in used), default=0)
    models = tuple(sorted({card.model for card in cards if card.memory_bytes > least}))
    narrowed = replace(needs, models=models)
    return narrowed if models and len(_cards_for(state, narrowed)) < len(cards) else None


def _cards_for(state: PoolState, needs: ResourceRequest) -> list[Card]:
    return [card for node in state.members() for card in node.record.cards if allows(needs, card)]


def least_load(needs: ResourceRequest) -> Load:
    """Return what a job takes wherever it runs. What part of a card a size is depends on its placement."""
    if (gpu := needs.gpu) is None or needs.gpu_optional:
        return Load()
    slices, names = needs.ranks * gpu.cards, Counter({gpu.offering: needs.ranks} if gpu.offering else {})
    if gpu.whole or gpu.profile:
        names[gpu.profile or WHOLE_CARD_OFFERING] += slices
    return Load(slices * (1000 if gpu.whole else max(1, (gpu.millionths or 0) * 1000 // MILLION)), 0, names)


def refuse_beyond_quota(state: PoolState, user: str, spec: JobSpec) -> None:
    if spec.preemptible or (quota := state.quota_of(user)) is None:
        return
    ranks = len(state.candidates(spec.needs)) if spec.needs.each_node else spec.needs.ranks
    needs = replace(spec.needs, ranks=ranks)
    load, gpu = least_load(needs), needs.gpu
    if load.millicards and gpu and gpu.memory_bytes:
        largest = max((card.memory_bytes for card in _cards_for(state, needs)), default=0)
        load.millicards *= max(1, 1000 * gpu.memory_bytes // largest) if largest else 1
    if part := excess(quota, Load(), load):
        raise BadRequest(
            f"the job needs more than the quota of {user}, which is {part}\n"
            "With --preemptible it may use idle GPUs beyond that."
        )


def on_quota_set(state: PoolState, event: events.QuotaSet) -> None:
    before = state.quotas.get(event.user)
    if before and before.configured:
        raise Conflict(f"the config sets the quota of {event.user}; change it there, and restart the pool")
    if event.quota is not None:
        state.quotas[event.user] = event.quota
    elif state.quotas.pop(event.user, None) is None:
        raise NotFound(f"{quoted(event.user)} has no quota of their own")
    state.changes.quotas[event.user] = event.quota
