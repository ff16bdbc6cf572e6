"""These functions find how large a share `--gpu auto` can give a job that must still be able to start."""

from __future__ import annotations

from bisect import bisect_left

from msgspec.structs import replace

from hirsel.model.jobs.spec import MILLION, GpuRequest, JobSpec, ResourceRequest
from hirsel.model.units import MIB
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.policy.quotas import never_allowed
from hirsel.scheduling.resources.capacity import Capacity, allows
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.state.pool_state import PoolState
from hirsel.scheduling.state.programs import Bounds, BoundsKey

GENEROUS = 0.67
"""A program that is not yet known gets this part of a card. The rest is for tasks that are sized by it."""
LEAST_BYTES = _STEP = 256 * MIB
_NEARLY_ALL = 0.9
"""A share of more than this part of a card might never fit beside a desktop, so it becomes the whole card."""


def bounds_of(state: PoolState, user: str, spec: JobSpec) -> Bounds | None:
    """Return the job's bounds, or `None` if not even the least share could ever start."""
    plain = GpuRequest(isolated=bool(spec.needs.gpu and spec.needs.gpu.isolated))
    key = BoundsKey(user, replace(spec.needs, gpu=plain, gpu_optional=False, avoid=()), spec.preemptible)
    if key not in state.programs.bounds:
        state.programs.bounds[key] = compute_bounds(state, key)
    return state.programs.bounds[key]


def request_for(bounds: Bounds, size: int) -> GpuRequest:
    if size > bounds.largest_bytes * (_NEARLY_ALL if bounds.largest.whole else 1):
        return bounds.largest
    return GpuRequest(memory_bytes=size, isolated=bounds.largest.isolated)


def compute_bounds(state: PoolState, key: BoundsKey) -> Bounds | None:
    """Go by the nodes in service, or else by all, since a job may wait for a node that is drained."""
    nodes = [node for node in state.members() if is_wanted(node, key.needs)]
    own = state.calendar.own_cards(key.needs.reservation)
    in_service = own.of_all([node.total() for node in nodes if node.in_service])
    return _within(state, key, in_service) or _within(state, key, own.of_all([x.total() for x in nodes]))


def _within(state: PoolState, key: BoundsKey, capacities: list[Capacity]) -> Bounds | None:
    needs = key.needs
    assert needs.gpu is not None
    plain = needs.gpu

    def can_start(gpu: GpuRequest) -> bool:
        request: ResourceRequest = replace(needs, gpu=gpu)
        if place(request, capacities) is None:
            return False
        return key.preemptible or not never_allowed(state, key.user, request)

    def sized(size: int) -> GpuRequest:
        return replace(plain, memory_bytes=size)

    slices = [each for capacity in capacities for each in capacity.kinds() if allows(needs, each.card)]
    slices = [each for each in slices if each.could_serve(sized(1))]
    exact = {each.memory_bytes for each in slices}
    sizes = sorted(exact.union(range(LEAST_BYTES, max(exact, default=0), _STEP)))
    if not (fitting := bisect_left(sizes, True, key=lambda size: not can_start(sized(size)))):
        return None
    most = sizes[fitting - 1]
    largest, cards = sized(most), [each.card for each in slices if not each.instance]
    if not needs.share_cards and (models := {card.model for card in cards if card.memory_bytes == most}):
        models |= {card.model for card in cards if card.memory_bytes >= most * _NEARLY_ALL}
        everywhere = models == {card.model for card in cards}
        whole = GpuRequest(models=() if everywhere else tuple(sorted(models)))
        largest = whole if can_start(whole) else largest
    if cards and can_start(fraction := GpuRequest(millionths=round(MILLION * GENEROUS))):
        return Bounds(largest, most, fraction, min(fraction.bytes_on(card.memory_bytes) for card in cards))
    size = int(most * GENEROUS) if most in exact else most
    return Bounds(largest, most, sized(size), size)
