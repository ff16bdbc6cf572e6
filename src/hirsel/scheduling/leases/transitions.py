"""An external lease is stored before its node makes anything, and deleted after all is undone."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hirsel.model.external_leases import ExternalLease, ExternalLeaseReport, LeaseState
from hirsel.model.messages import Lend
from hirsel.scheduling.dispatch.mig_setup import bound
from hirsel.scheduling.leases.guest_conflicts import redefined_as
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def order_leases(state: PoolState, node: NodeLedger) -> None:
    state.order(node.id, Lend([replace(external) for external in node.loans.values()]))


def save_lease(state: PoolState, external: ExternalLease) -> None:
    state.ledger.put_lease(external)
    state.changes.loans[external.id] = external


def on_lease_released(state: PoolState, event: events.LeaseReleased) -> None:
    if (external := state.loans.get(event.loan)) and external.state != "returning":
        _set_state(state, external, "returning")
        order_leases(state, state.nodes[external.node])


def on_lease_split(state: PoolState, event: events.LeaseSplit) -> None:
    old = state.loans[event.loan]
    place, device = next((p, x) for p in old.places for x in p.leases if x.uuid == event.uuid)
    rest = (replace(p, leases=tuple(x for x in p.leases if x is not device)) for p in old.places)
    old.places = tuple(p for p in rest if p.leases)
    # What is left of a named offering still counts as its one holder.
    alone = replace(place, leases=(device,), offering=place.offering if len(place.leases) == 1 else None)
    save_lease(state, old)
    save_lease(state, replace(old, id=event.id, places=(alone,), token=None))
    order_leases(state, state.nodes[old.node])


def on_remade(state: PoolState, event: events.Remade) -> None:
    external = state.loans[event.loan]
    _set_state(state, external, "making")
    order_leases(state, state.nodes[external.node])


def on_lease_reports(state: PoolState, node: NodeLedger, reports: Iterable[ExternalLeaseReport]) -> None:
    changed = False
    for report in reports:
        if (external := node.loans.get(report.id)) and external.version == report.version:
            if guest := redefined_as(node, external):
                external.guest = guest.uuid
                _set_state(state, external, "held")
            else:
                _apply_report(state, node, external, report)
            changed |= external.version != report.version or external.id not in node.loans
    if changed:
        order_leases(state, node)


def forget_leases(state: PoolState, node: NodeLedger) -> None:
    for external in list(node.loans.values()):
        delete_lease(state, external)


def _apply_report(
    state: PoolState, node: NodeLedger, external: ExternalLease, report: ExternalLeaseReport
) -> None:
    # A MIG instance has a UUID only once it is made, and may have another after a reboot.
    places = tuple(replace(p, leases=tuple(bound(node, x) or x for x in p.leases)) for p in external.places)
    name = next((guest.name for guest in node.guests if guest.uuid == external.guest), external.holder)
    if (places, name) != (external.places, external.holder):
        external.places, external.holder = places, name
        save_lease(state, external)
    match external.state, report.stage:
        case "returning", "returned":
            delete_lease(state, external)
        case "making", "ready":
            # If the card could not be read just after it was cut, the instance's UUID is not known yet.
            if all(bound(node, lease) for lease in external.leases):
                _set_state(state, external, "held")
        case "making", "failed" if external.version:  # it was only being mended
            _set_state(state, external, "held", report.problem)
        case "making", "failed":
            external.refusal = report.problem
            _set_state(state, external, "returning")
        case "returning", "failed":  # nothing was undone, so its holder still has it
            _set_state(state, external, "held", report.problem)
        case "held", "abandoned":
            external.abandoned = True
            _set_state(state, external, "returning")
        case _ if external.problem != report.problem:
            external.problem = report.problem
            save_lease(state, external)


def _set_state(state: PoolState, external: ExternalLease, to: LeaseState, problem: str | None = None) -> None:
    external.state, external.version, external.problem = to, external.version + 1, problem
    save_lease(state, external)


def delete_lease(state: PoolState, external: ExternalLease) -> None:
    state.ledger.remove_lease(external)
    state.changes.loans[external.id] = None
