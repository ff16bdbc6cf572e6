"""The life of a loan. It is stored before its node makes anything, and deleted after all is undone."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hirsel.model.external_leases import ExternalLease, ExternalLeaseReport, LeaseState
from hirsel.model.messages import Lend
from hirsel.scheduling.dispatch.mig_setup import bound
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def order_loans(state: PoolState, node: NodeLedger) -> None:
    state.order(node.id, Lend([replace(loan) for loan in node.loans.values()]))


def save_loan(state: PoolState, loan: ExternalLease) -> None:
    state.ledger.put_lease(loan)
    state.changes.loans[loan.id] = loan


def on_lease_released(state: PoolState, event: events.LeaseReleased) -> None:
    if (loan := state.loans.get(event.loan)) and loan.state != "returning":
        _turn(state, loan, "returning")
        order_loans(state, state.nodes[loan.node])


def on_remade(state: PoolState, event: events.Remade) -> None:
    loan = state.loans[event.loan]
    _turn(state, loan, "making")
    order_loans(state, state.nodes[loan.node])


def on_loan_reports(state: PoolState, node: NodeLedger, reports: Iterable[ExternalLeaseReport]) -> None:
    turned = False
    for report in reports:
        if (loan := node.loans.get(report.id)) and loan.version == report.version:
            _hear(state, node, loan, report)
            turned |= loan.version != report.version or loan.id not in node.loans
    if turned:
        order_loans(state, node)


def forget_loans(state: PoolState, node: NodeLedger) -> None:
    for loan in list(node.loans.values()):
        _delete(state, loan)


def _hear(state: PoolState, node: NodeLedger, loan: ExternalLease, report: ExternalLeaseReport) -> None:
    # A MIG instance has a UUID only once it is made, and may have another after a reboot.
    places = tuple(replace(p, leases=tuple(bound(node, x) or x for x in p.leases)) for p in loan.places)
    if places != loan.places:
        loan.places = places
        save_loan(state, loan)
    if (name := next((g.name for g in node.guests if g.uuid == loan.guest), loan.holder)) != loan.holder:
        loan.holder = name
        save_loan(state, loan)
    match loan.state, report.stage:
        case "returning", "returned":
            _delete(state, loan)
        case "making", "ready":
            # If the card could not be read just after it was cut, the instance's UUID is not known yet.
            if all(bound(node, lease) for lease in loan.leases):
                _turn(state, loan, "held")
        case "making", "failed" if loan.version:  # it was only being mended
            _turn(state, loan, "held", report.problem)
        case "making", "failed":
            loan.refusal = report.problem
            _turn(state, loan, "returning")
        case "returning", "failed":  # nothing was undone, so its holder still has it
            _turn(state, loan, "held", report.problem)
        case "held", "abandoned":
            loan.abandoned = True
            _turn(state, loan, "returning")
        case _ if loan.problem != report.problem:
            loan.problem = report.problem
            save_loan(state, loan)


def _turn(state: PoolState, loan: ExternalLease, to: LeaseState, problem: str | None = None) -> None:
    loan.state, loan.version, loan.problem = to, loan.version + 1, problem
    save_loan(state, loan)


def _delete(state: PoolState, loan: ExternalLease) -> None:
    state.ledger.remove_lease(loan)
    state.changes.loans[loan.id] = None
