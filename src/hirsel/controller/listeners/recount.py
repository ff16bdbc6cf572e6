"""This module finds out, as a node joins, what it has done that the store does not know of."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from hirsel.controller.controller import Controller
from hirsel.controller.store.continuity import FAR_AHEAD
from hirsel.model import messages as m
from hirsel.model.errors import Conflict
from hirsel.model.external_leases import ExternalLease
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt
from hirsel.scheduling.state import events

logger = logging.getLogger(__name__)

_REPLACED = "a copy of this pool was restored and has its nodes now; bring this one down"


def check_continuity(controller: Controller, hello: m.Hello) -> None:
    """Refuse a node that obeys a later controller, and allow for the ids that it has seen."""
    continuity, seen = controller.continuity, hello.high_water
    if seen is None:
        return
    controller.flush()
    if seen.generation > continuity.generation and not hello.info.local:
        if controller.view.term.paused != _REPLACED:
            logger.error("%s", _REPLACED)
            controller.apply(events.Paused(_REPLACED))
        raise Conflict(
            "this node obeys a controller that was restored later than the one that answers; "
            "give it that one's address with `hirsel join`"
        )
    ahead = seen.job + FAR_AHEAD if seen.job > controller.last_job else 0
    if continuity.is_behind(seen):
        continuity.declare_loss(m.HighWater(seen.generation, ahead, seen.ticket))
        controller.reload()
    elif ahead:
        continuity.skip_jobs(ahead)
        controller.last_job = ahead


def needs_recount(controller: Controller, hello: m.Hello) -> bool:
    return hello.high_water is not None and (
        hello.high_water.generation != controller.continuity.generation
        or bool(controller.store.damaged or controller.store.skipped)
        or not all(_is_recorded(controller, ticket) for ticket in hello.tickets)
        or _holds_restored_jobs(controller)
    )


def _holds_restored_jobs(controller: Controller) -> bool:
    """Say whether a gang may still await adoption. The parts that nodes reported before are not stored."""
    jobs = controller.view.jobs.values() if controller.continuity.generation else ()
    return any(entry.job.restored for entry in jobs)


def missed_leases(
    controller: Controller, hello: m.Hello, recounted: m.Recounted
) -> tuple[list[ExternalLease], bool]:
    """Return the leases of which the node may know more than the store, and whether they are all it has."""
    if recounted.leases is None or hello.high_water is None:
        return [], False
    if hello.high_water.generation != controller.continuity.generation:
        return recounted.leases, True
    return [lease for lease in recounted.leases if ("loans", lease.id) in controller.store.skipped], False


def skip_past(controller: Controller, ordered: list[m.Ordered]) -> None:
    """Give no id that a keeper still uses, as one does that has outlived its whole home."""
    if (last := max((order.job for order in ordered), default=0)) > controller.last_job:
        controller.continuity.skip_jobs(last)
        controller.last_job = last


def unknown_attempts(
    controller: Controller, hello: m.Hello, ordered: list[m.Ordered]
) -> list[UnknownAttempt]:
    """Return the node's attempts that have no record, save for those that ended and belong to no open job."""
    live = set(hello.tickets)
    found: dict[int, UnknownAttempt] = {}
    for attempt in _attempts(controller, ordered):
        if attempt.ticket in live or attempt.of_open_job:
            found[attempt.ticket] = attempt
    for ticket in live - found.keys():
        found[ticket] = UnknownAttempt(ticket)
    return [attempt for attempt in found.values() if _is_unknown(controller, attempt, attempt.ticket in live)]


def _is_unknown(controller: Controller, attempt: UnknownAttempt, live: bool) -> bool:
    if attempt.order and attempt.order.job in controller.store.damaged:
        return True
    return not _is_recorded(controller, attempt.ticket) and not (live and _is_superseded(controller, attempt))


def _attempts(controller: Controller, ordered: list[m.Ordered]) -> Iterator[UnknownAttempt]:
    for order in ordered:
        is_open = order.job in controller.view.jobs and _is_same_job(controller, order)
        for ticket, index, number in order.tasks:
            yield UnknownAttempt(ticket, order, index, number, is_open)


def _is_same_job(controller: Controller, order: m.Ordered) -> bool:
    command = controller.store.command(order.job)
    return (command.tag, command.user) == (order.tag, order.user)


def _is_recorded(controller: Controller, ticket: int) -> bool:
    return ticket in controller.view.tickets or controller.continuity.gave("last_ticket", ticket)


def _is_superseded(controller: Controller, attempt: UnknownAttempt) -> bool:
    """Say whether its task has had this attempt or a later one, and is past it."""
    order = attempt.order
    task = controller.store.task(order.job, attempt.index) if order else None
    return bool(
        order
        and task
        and any(each.ticket >= attempt.ticket for each in task.attempts)
        and _is_same_job(controller, order)
    )
