"""These handlers drain and resume nodes, at once or at a planned time."""

from __future__ import annotations

import math

from hirsel.model.dates import format_time
from hirsel.model.errors import BadRequest
from hirsel.model.records import Maintenance
from hirsel.scheduling.lifecycle.reservations import move_off_bad_cards
from hirsel.scheduling.policy.timed_jobs import refuse_the_past
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def on_drained(state: PoolState, event: events.Drained) -> None:
    """Resume a node, or drain it. A drain with a start replaces the node's plan, and any other amends it."""
    node, asked = state.nodes[event.node], event.maintenance
    old = node.record.maintenance or Maintenance()
    for what, at in (("--at", asked.start), ("--until", asked.end)):
        if at is not None:
            refuse_the_past(at, what, state.now)
    if asked.start is None:
        new = Maintenance(old.start, asked.end or old.end, asked.reason or old.reason)
        draining = True
    else:
        new = Maintenance(asked.start, asked.end, asked.reason or old.reason)
        # Maintenance that has begun may be put off, but a node that was drained by hand stays so.
        draining = node.record.draining and (old.start or math.inf) > state.now
    if new.start and new.end and new.end <= new.start:
        start, end = (format_time(at, zone=True) for at in (new.start, new.end))
        raise BadRequest(f"--until {end} is not after --at {start}; the end must come after the start")
    if event.draining:
        _set(
            state,
            node,
            draining or (new.start or math.inf) <= state.now,
            None if new == Maintenance() else new,
        )
    else:
        _set(state, node, False, None)
    move_off_bad_cards(state, again=True)


def begin_and_end(state: PoolState) -> None:
    """Drain the nodes whose maintenance has begun, and resume those on which it is over."""
    for id, planned in list(state.calendar.maintenance.items()):
        node = state.nodes[id]
        if (planned.end or math.inf) <= state.now:
            _set(state, node, False, None)
        elif (planned.start or math.inf) <= state.now and not node.record.draining:
            _set(state, node, True, planned)


def _set(state: PoolState, node: NodeLedger, draining: bool, maintenance: Maintenance | None) -> None:
    node.record.draining, node.record.maintenance = draining, maintenance
    state.calendar.set_maintenance(node.id, maintenance)
    state.save_node(node)


def forget_drain(state: PoolState, node: NodeLedger) -> None:
    """End the drain and the plan of a node that has left the pool, and store the node."""
    _set(state, node, False, None)
