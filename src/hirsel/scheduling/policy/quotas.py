"""These functions say what a job counts for against its user's quotas, and whether it is within them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.gpus.cards import Card
from hirsel.model.jobs.spec import MILLION, WHOLE_CARD_OFFERING, JobSpec, ResourceRequest
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, Placement
from hirsel.model.text import quoted
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.resources.capacity import Capacity, allows
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.state import events
from hirsel.scheduling.state.fair_share import Group, User, excess, load_of
from hirsel.scheduling.state.pool_state import PoolState


class Charge(NamedTuple):
    """A quota that a user's jobs count against, with the user or group whose holdings it limits."""

    name: str
    quota: Quota
    holder: User | Group

    def excess(self, held: Load, more: Load) -> str | None:
        """Name the limit that `more` would pass, if any, as in `the quota of @lab, which is 2 GPUs`."""
        part = excess(self.quota, held, more)
        return part and f"the quota of {self.name}, which is {part}"


def charges_of(state: PoolState, name: str) -> list[Charge]:
    """Return the user's own quota or else the default, and then those of the user's groups."""
    if not state.quotas:
        return []
    user, own = state.user(name), state.quota_of(name)
    groups = (Charge(x.name, state.quotas[x.name], x) for x in user.groups if x.name in state.quotas)
    return [Charge(name, own, user), *groups] if own else list(groups)


def is_beyond(state: PoolState, job: Job, load: Load) -> bool:
    return any(each.excess(each.holder.held, load) for each in charges_of(state, job.user))


def over_quota(state: PoolState, job: Job, load: Load) -> str | None:
    """Name the limit that keeps the job from this load. A preemptible job has none."""
    return None if job.spec.preemptible else passed_by(state, job.user, load)


def passed_by(state: PoolState, user: str, load: Load) -> str | None:
    """Name the limit that the user would pass by holding this too, where it could not be preempted."""
    return next(
        filter(None, (x.excess(x.holder.non_preemptible, load) for x in charges_of(state, user))), None
    )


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
    load = Load(0, needs.ranks * needs.millicpus, Counter(), needs.ranks * needs.memory_bytes)
    if (gpu := needs.gpu) is None or needs.gpu_optional:
        return load
    slices = needs.ranks * gpu.cards
    if gpu.offering:
        load.offerings[gpu.offering] += needs.ranks
    if gpu.whole or gpu.profile:
        load.offerings[gpu.profile or WHOLE_CARD_OFFERING] += slices
    load.millicards = slices * (1000 if gpu.whole else max(1, (gpu.millionths or 0) * 1000 // MILLION))
    return load


def never_allowed(state: PoolState, user: str, needs: ResourceRequest) -> str | None:
    """Name a limit that the request passes wherever a pass would place it, even in the empty pool."""
    if not (charges := charges_of(state, user)):
        return None

    def passed(load: Load) -> str | None:
        return next(filter(None, (each.excess(Load(), load) for each in charges)), None)

    ranks, gpu = needs.ranks, needs.gpu
    if needs.each_node:
        ranks = max(1, sum(node.in_service and is_wanted(node, needs) for node in state.members()))
    if (
        (part := passed(least_load(replace(needs, ranks=ranks))))
        or not gpu
        or gpu.whole
        or needs.gpu_optional
    ):
        return part
    slices, names = ranks * gpu.cards, (name for each in charges for name in each.quota.offerings)
    if not passed(Load(1000 * slices, 0, Counter(dict.fromkeys(names, slices)))):
        return None
    # What a slice counts for depends on its card, so the request is placed as a pass would place it.
    needs = replace(needs, most_ranks=None)
    for first in chain([needs], on_each_kind_of_card(state, needs)):
        request: ResourceRequest | None = first
        while request and (places := place(request, _empty_nodes(state, request))):
            if not (found := passed(load_of(state.nodes, places))):
                return None
            part, request = part or found, on_larger_cards(state, request, places)
    return part


def _empty_nodes(state: PoolState, needs: ResourceRequest) -> list[Capacity]:
    nodes = (node for node in state.members() if node.in_service or not needs.each_node)
    return [node.total() for node in nodes if is_wanted(node, needs)]


def on_each_kind_of_card(state: PoolState, needs: ResourceRequest) -> Iterator[ResourceRequest]:
    """Narrow a request to each model of card in turn, and to its nodes with MIG and those without."""
    kinds: dict[tuple[str, bool], dict[str, None]] = {}
    for node in state.members() if needs.gpu and not needs.each_node else ():
        for each in node.total().kinds() if is_wanted(node, needs) else ():
            if needs.gpu and allows(needs, each.card) and each.shares(needs.gpu):
                kinds.setdefault((each.card.model, each.instance is not None), {})[node.name] = None
    for (model, _), names in kinds.items() if len(kinds) > 1 else ():
        yield replace(needs, models=(model,), on=tuple(names))


def refuse_beyond_quota(state: PoolState, user: str, spec: JobSpec) -> None:
    if not spec.preemptible and (part := never_allowed(state, user, spec.needs)):
        raise BadRequest(
            f"the job needs more than {part}\nWith --preemptible it may use what is idle beyond that."
        )


def jobs_never_allowed(state: PoolState, name: str) -> list[int]:
    """Return the waiting jobs that the quota of this name covers, and that their quotas can never allow."""
    found, known = [], dict[tuple[str, ResourceRequest], bool]()
    for entry in state.jobs.values():
        user, spec = entry.job.user, entry.job.spec
        if entry.has_tasks_to_give and not spec.preemptible:
            if (key := (user, spec.needs)) not in known:
                covered = any(each.quota.user == name for each in charges_of(state, user))
                known[key] = covered and never_allowed(state, *key) is not None
            found += [entry.job.id] * known[key]
    return sorted(found)


def on_quota_set(state: PoolState, event: events.QuotaSet) -> None:
    before = state.quotas.get(event.user)
    if before and before.configured:
        raise Conflict(f"the config sets the quota of {event.user}; change it there, and restart the pool")
    if event.quota is not None:
        state.quotas[event.user] = event.quota
    elif state.quotas.pop(event.user, None) is None:
        raise NotFound(f"{quoted(event.user)} has no quota of their own")
    state.changes.quotas[event.user] = event.quota
