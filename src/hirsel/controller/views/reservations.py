"""These views show reservations."""

from __future__ import annotations

from hirsel.controller.views.jobs import View
from hirsel.model.reservations import BookedCard, Reservation
from hirsel.scheduling.policy.booking import problem_of
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView


def reservation_view(state: PoolView, reservation: Reservation) -> View:
    gpu = reservation.needs.gpu
    grants = (grant for card in reservation.cards for grant in state.nodes[card.node].holdings.values())
    running = {grant.job for grant in grants if grant.holder.spec.needs.reservation == reservation.id}
    return {
        "id": reservation.name,
        "state": "active" if reservation.start <= state.now else "planned",
        "users": list(reservation.users),
        "made_by": reservation.made_by,
        "from": reservation.start,
        "until": reservation.end,
        "gpu": gpu and gpu.describe(),
        "cards": [_card(state.nodes[card.node], card.uuid) for card in reservation.cards],
        "jobs": [str(job) for job in sorted(running)],
        "reason": reservation.reason,
        "problem": problem_of(state, reservation),
    }


def _card(node: NodeLedger, uuid: str) -> View:
    card = node.card(uuid)
    return {"node": node.name, "uuid": uuid, "index": card and card.index, "model": card and card.model}


def next_reservation(state: PoolView, node: NodeLedger, uuid: str) -> View | None:
    """Return the present or next reservation of a card."""
    if (booking := state.calendar.next_booking(BookedCard(node.id, uuid), None)) is None:
        return None
    return {"id": booking.name, "users": list(booking.users), "from": booking.start, "until": booking.end}


def drain_views(state: PoolView) -> list[View]:
    """List the nodes that are drained, or will be."""
    unplanned = dict.fromkeys(("at", "until", "reason"))
    return [
        {"node": node.name, "draining": node.record.draining} | (maintenance_view(node) or unplanned)
        for node in sorted(state.members(), key=lambda node: node.name)
        if node.record.draining or node.record.maintenance
    ]


def maintenance_view(node: NodeLedger) -> View | None:
    planned = node.record.maintenance
    return {"at": planned.start, "until": planned.end, "reason": planned.reason} if planned else None
