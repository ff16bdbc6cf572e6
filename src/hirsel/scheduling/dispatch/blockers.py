"""These functions find the running jobs whose end would make room for a job that waits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Placement
from hirsel.scheduling.placement.fit import only_gpu, place
from hirsel.scheduling.policy.forecast import capacity_without
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.restriction import Restriction
from hirsel.scheduling.state.pool_state import PoolState, holder_id

_MOST_NAMED = 5
_MOST_TRIED = 32
"""Each try is a forecast, so this bounds what one answer costs in a large pool."""


class Blockers(NamedTuple):
    """The first few of the jobs and tasks that are in a request's way, and what there is to say of them."""

    jobs: list[str]
    text: str


def blockers_of(state: PoolState, needs: ResourceRequest, restriction: Restriction) -> Blockers | None:
    """Return the jobs of which any one would make room, or else some that would do so together.

    There are none if the request fits now, or if it would not fit even with every job gone.
    """
    hold = next((each.places for each in state.plan.holds if each.needs == needs), None)
    needs, nodes = replace(needs, most_ranks=None), state.candidates(needs)
    forecast = _Forecast(needs, restriction)
    if forecast.fits(nodes, []):
        return None
    alone = _enough_alone(forecast, nodes)
    if names := _names(state, islice(alone, _MOST_NAMED + 1)):
        return _in_words(names, "job", "or", "another")
    places = hold or place(needs, restriction.of_all([node.free_if_drained() for node in nodes]))
    if places and (names := _names(state, _together(state, forecast, places))):
        return _in_words(names, "jobs" if names[1:] else "job", "and", f"{len(names) - _MOST_NAMED:,} more")
    return None


class _Forecast(NamedTuple):
    needs: ResourceRequest
    restriction: Restriction

    def fits(self, nodes: Sequence[NodeLedger], gone: Iterable[JobAllocation]) -> bool:
        ids = frozenset(grant.id for grant in gone)
        capacities = [capacity_without(node, frozenset(node.holdings.keys() & ids)) for node in nodes]
        return place(self.needs, self.restriction.of_all(capacities)) is not None


def _enough_alone(forecast: _Forecast, nodes: list[NodeLedger]) -> Iterator[JobAllocation]:
    """Yield grants whose end alone would make room. Each try forecasts only the nodes that can matter."""
    needs = forecast.needs
    suspects = islice(_suspects(nodes, needs), _MOST_TRIED)
    if needs.each_node:
        lacking = [node for node in nodes if not forecast.fits([node], [])]
        for _, grant in suspects:
            if all(node.id in grant.by_node for node in lacking) and forecast.fits(lacking, [grant]):
                yield grant
    elif needs.ranks > 1:
        by_id = {node.id: node for node in nodes}
        roomy = {
            id: node
            for id, node in by_id.items()
            if needs.gpu_optional or capacity_without(node, frozenset()).ranks_that_fit(needs)
        }
        for _, grant in suspects:
            its = {id: by_id[id] for id in grant.by_node if id in by_id}
            if forecast.fits(list((roomy | its).values()), [grant]):
                yield grant
    else:
        yield from (grant for node, grant in suspects if forecast.fits([node], [grant]))


def _suspects(nodes: list[NodeLedger], needs: ResourceRequest) -> Iterator[tuple[NodeLedger, JobAllocation]]:
    """Yield each grant once, where its node could hold a rank and it may have what that node lacks."""
    seen = set()
    for node in nodes:
        if needs.gpu_optional or node.free_if_drained().ranks_that_fit(needs):
            lacks_cards = not needs.gpu_optional and not node.free().ranks_that_fit(only_gpu(needs))
            for grant in node.holdings.values():
                if grant.id not in seen and (grant.devices_on(node.id) or not lacks_cards):
                    seen.add(grant.id)
                    yield node, grant


def _together(state: PoolState, forecast: _Forecast, places: Sequence[Placement]) -> list[JobAllocation]:
    """Return grants that must all end for these placements to be free. The latest are spared first."""
    nodes = [state.nodes[id] for id in dict.fromkeys(each.node for each in places)]
    cards = {(each.node, lease.card_uuid) for each in places for lease in each.leases}
    grants = list({grant.id: grant for node in nodes for grant in node.holdings.values()}.values())
    on_cards = [x for x in grants if any((p.node, y.card_uuid) in cards for p in x.places for y in p.leases)]
    needed = next((some for some in (on_cards, grants) if forecast.fits(nodes, some)), [])
    for grant in needed[::-1] if len(needed) <= _MOST_TRIED else ():
        if forecast.fits(nodes, fewer := [other for other in needed if other is not grant]):
            needed = fewer
    return needed


def _names(state: PoolState, grants: Iterable[JobAllocation]) -> list[str]:
    return [holder_id(state, x) for x in sorted(grants, key=lambda grant: (grant.job, grant.id))]


def _in_words(names: list[str], noun: str, conjunction: str, rest: str) -> Blockers:
    *first, last = names[:_MOST_NAMED] + [rest] * (len(names) > _MOST_NAMED)
    listed = f"{', '.join(first)} {conjunction} {last}" if first else last
    return Blockers(names[:_MOST_NAMED], f"the end of {noun} {listed} would make room")
