"""The room that a node would have if some of its jobs were gone, and when they will be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from msgspec.structs import replace

from hirsel.model.records import Placement
from hirsel.scheduling.resources.attribution import NO_USE
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import Holding, NodeLedger
from hirsel.scheduling.state.pool_state import PoolState

_MOST_KEPT = 256


def ends_on(state: PoolState, node: NodeLedger) -> dict[int, float]:
    """By grant, the latest that it can end. One that is being stopped counts as ended."""
    ends = {}
    for (grant, _), holding in node.holdings.items():
        if grant not in ends:
            entry = state.jobs[holding.job]
            attempts = [state.tickets[ticket].attempt for ticket in entry.grants[grant].tickets]
            # From its order and not its start, or an estimate would slide while tasks keep starting.
            opened = entry.grants[grant].opened_at
            starts = (
                (each.started_at or state.now) if each.ahead else opened for each in attempts if not each.halt
            )
            began = max(starts, default=None)
            spec = entry.job.spec
            latest = state.now if began is None else began + (spec.time_limit or math.inf) + spec.grace
            ends[grant] = max(state.now, latest)
    return ends


def capacity_without(
    state: PoolState, node: NodeLedger, gone: frozenset[int], taken: Sequence[Placement] = ()
) -> Capacity:
    """`gone` are grants, and `taken` are places that other jobs will have had by then."""
    now = node.free()
    if not gone and not taken and not node.freeing:
        return now
    basis, capacities = state.imagined.get(node.id, (None, {}))
    if basis is not now or len(capacities) > _MOST_KEPT:
        state.imagined[node.id] = now, (capacities := {})
    if (key := (gone, tuple(taken))) not in capacities:
        capacities[key] = _imagine(state, node, gone, taken).free()
    return capacities[key]


def _imagine(
    state: PoolState, node: NodeLedger, gone: frozenset[int], taken: Sequence[Placement]
) -> NodeLedger:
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
        if account.use is not NO_USE:
            uses[card.uuid] = dataclasses.replace(account.use, excess_bytes=0, freeing=False)
    then = NodeLedger(replace(node.record, cards=tuple(cards)), lambda ticket: None, lambda: state.now)
    then.assumed_use = uses
    then.holdings = {key: holding for key, holding in node.holdings.items() if key[0] not in gone}
    then.preparing = node.preparing | {(0, at): Holding(0, place) for at, place in enumerate(taken)}
    then.loans, then.guests = node.loans, node.guests
    return then
