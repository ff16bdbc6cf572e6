"""A forecast gives the capacity that a node would have if some jobs were gone, and when they will be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hirsel.model.records import Placement
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState

_MAX_CACHED = 256


def ends_on(state: PoolState, node: NodeLedger) -> Mapping[int, float]:
    """Return the latest that each grant can end, which may be past. One that is being stopped has ended."""
    if node.ends is not None:
        return node.ends
    ends, prefilled = {}, False
    for grant in node.holdings.values():
        latest = -math.inf
        for ticket in grant.tickets:
            if (attempt := state.tickets[ticket].attempt).halt:
                continue
            if attempt.ahead:
                prefilled = True
                spec, began = grant.holder.spec, attempt.started_at or state.now
                end = began + (spec.time_limit or math.inf) + spec.grace
            else:  # from its order and not its start, or an estimate would slide while tasks keep starting
                end = grant.end or math.inf
            if end > latest:
                latest = end
        ends[grant.id] = latest
    node.ends = None if prefilled else ends  # the end of a prefilled task moves until it starts
    return ends


def capacity_without(node: NodeLedger, gone: frozenset[int], taken: Sequence[Placement] = ()) -> Capacity:
    """Return the node's capacity without the grants in `gone`, once other jobs have had `taken`."""
    if not gone and not taken and not node.freeing:
        return node.free()
    forecasts = node.forecasts
    if len(forecasts) > _MAX_CACHED:
        forecasts.clear()
    if (key := (gone, tuple(taken))) not in forecasts:
        forecasts[key] = _imagine(node, gone, taken).free()
    return forecasts[key]


def _imagine(node: NodeLedger, gone: frozenset[int], taken: Sequence[Placement]) -> NodeLedger:
    cards, uses = [], {}
    for account in node.accounts():
        card = account.card
        if card.processes:  # of which only what the pool did not start is still there
            kept = tuple(
                each
                for each in card.processes
                if each.ticket is None
                and each.pid not in account.use.presumed
                and (each.user is not None or each.instance in account.foreign_instances)
            )
            card = replace(card, processes=kept)
        cards.append(card)
        use = uses[card.uuid] = account.use
        if use.excess_bytes or use.freeing:
            uses[card.uuid] = dataclasses.replace(use, excess_bytes=0, freeing=False)
    then = node.imagined(tuple(cards), gone, taken)
    then.assumed_use = uses
    return then
