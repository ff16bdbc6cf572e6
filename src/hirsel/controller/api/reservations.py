"""These handlers make, list and end reservations, and decide who may use one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from hirsel.controller.authentication import is_among
from hirsel.controller.controller import Controller
from hirsel.controller.user_lookup import why_unknown
from hirsel.controller.views.jobs import View
from hirsel.controller.views.reservations import drain_views, reservation_view
from hirsel.model.errors import BadRequest, Denied
from hirsel.model.jobs.options import check_names, parse_gpu, parse_text, parse_words
from hirsel.model.jobs.spec import JobSpec, ResourceRequest
from hirsel.model.quotas import parse_user
from hirsel.model.reservations import MAX_USERS, Allowance, Reservation, parse_reservation_id
from hirsel.model.text import counted, first_of
from hirsel.model.times import parse_time
from hirsel.scheduling.policy.quotas import passed_by
from hirsel.scheduling.policy.timed_jobs import reservation_named
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call


async def reservations(controller: Controller, call: Call) -> View:
    listed = sorted(controller.view.calendar.reservations.values(), key=lambda each: (each.start, each.id))
    views = [reservation_view(controller.view, each) for each in listed]
    return {"reservations": views, "maintenance": drain_views(controller.view)}


async def reserve(controller: Controller, call: Call) -> View:
    id, settings, allowance = int(controller.store.number("last_reservation")) + 1, controller.settings, None
    wanted = _asked_for(call.fields, id, call.caller.name, controller.clock.now())
    if not call.caller.admin:
        if not settings.allow_reservations:
            raise Denied(
                "only administrators may reserve cards in this pool\n"
                "One can book them for you with --user, or set [pool] allow_reservations."
            )
        allowance = Allowance(
            settings.max_reserved_gpus, settings.max_reserved_gpu_hours, settings.max_reserved_ahead
        )
    controller.apply_and_commit(events.Reserved(wanted, allowance))
    made = reservation_named(controller.view, id)
    return reservation_view(controller.view, made) | {"warnings": list(_warnings(controller, made))}


def _asked_for(fields: Mapping[str, Any], id: int, caller: str, now: float) -> Reservation:
    """Return the reservation that a request asks for, as yet with no cards."""
    check_names(fields, ("gpu", "gpu_model", "on", "from", "until", "users", "reason"))
    given = {name: value for name, value in fields.items() if value is not None}
    if "gpu" not in given or (gpu := parse_gpu(given["gpu"])) is None:
        raise BadRequest("a reservation needs cards, as in --gpu 2")
    if "until" not in given:
        raise BadRequest("a reservation needs an end, as in --until 'friday 17:00'")
    users = tuple(map(parse_user, parse_words(given.get("users", ()), "--user")))
    if len(users) > MAX_USERS:
        raise BadRequest(f"--user names {len(users):,} users; the limit is {MAX_USERS}, so name a @group")
    models, on = (
        parse_words(given.get("gpu_model", ()), "--gpu-model"),
        parse_words(given.get("on", ()), "--on"),
    )
    start = parse_time(given.get("from", now), "--from", now)
    return Reservation(
        id=id,
        made_by=caller,
        users=users or (caller,),
        needs=ResourceRequest(gpu=gpu, models=models, on=on, millicpus=0),
        start=start,
        end=parse_time(given["until"], "--until", now, after=start),
        reason=parse_text(given["reason"], "--reason") if "reason" in given else None,
    )


def _warnings(controller: Controller, made: Reservation) -> Iterator[str]:
    if made.needs.gpu and not made.needs.gpu.whole:
        yield f"cards are booked whole, so {made.name} has {counted(len(made.cards), 'whole card')}"
    for name in made.users:
        if name != made.made_by and (problem := why_unknown(name)):
            yield problem
        if part := not name.startswith("@") and passed_by(
            controller.pool.state, name, Load(1000 * len(made.cards))
        ):
            yield f"quotas hold in a reservation too, and with all its cards {name} would now pass {part}"


async def unreserve(controller: Controller, call: Call) -> View:
    reservation = reservation_named(controller.view, parse_reservation_id(unquote(call.target)))
    if reservation.made_by != call.caller.name and not call.caller.admin:
        raise Denied(
            f"reservation {reservation.name} was made by {reservation.made_by}, "
            "and only they or an administrator may end it"
        )
    controller.apply_and_commit(events.Unreserved(reservation.id))
    return {"id": reservation.name}


def check_may_use(controller: Controller, spec: JobSpec, user: str) -> None:
    """Raise if the job names a reservation that is not for its user."""
    if spec.needs.reservation is not None:
        reservation = reservation_named(controller.view, spec.needs.reservation)
        if not is_among(user, reservation.users):
            raise Denied(
                f"reservation {reservation.name} is for {first_of(reservation.users)}, not for {user}"
            )
