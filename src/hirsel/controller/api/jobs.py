"""These handlers show and control a job that has been submitted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from hirsel.controller import user_lookup
from hirsel.controller.api.admission import (
    auto_share,
    check_mpi,
    check_open,
    outcomes_awaited,
    states_awaited,
    within_rules,
)
from hirsel.controller.api.reservations import check_may_use
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, view_of
from hirsel.model.batch.submission import with_only_conditions
from hirsel.model.errors import BadRequest, Conflict, Denied
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.jobs.options import update_spec
from hirsel.model.jobs.submission import parse_annotations
from hirsel.model.records import Job, State, Task
from hirsel.model.times import with_begin_parsed
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call

_FINISHED: tuple[State, ...] = ("succeeded", "failed", "cancelled")


async def show(controller: Controller, call: Call) -> View:
    return view_of(controller, *controller.resolve(parse_ref(call.target)))


async def cancel(controller: Controller, call: Call) -> View:
    ref = parse_ref(call.target)
    job, _ = controller.resolve(ref)
    reason = f"it was cancelled by {call.caller.name}"
    grace, only_queued = call.duration("grace"), call.flag("only_queued")
    controller.apply_and_commit(
        events.Cancelled(ref.job, ref.task, reason, grace, _binds(call, job), only_queued)
    )
    return await show(controller, call)


async def retry(controller: Controller, call: Call) -> View:
    job, one = controller.resolve(parse_ref(call.target))
    wanted = [state for state in _FINISHED[1:] if call.flag(state)] or list(_FINISHED)
    if len(wanted) == len(_FINISHED) and (job.unfinished if one is None else one.state not in _FINISHED):
        hint = "; to run its failed tasks again now, add --failed" if one is None else ""
        raise Conflict(f"job {call.target} has not ended{hint}")
    event, count = _retrying(controller, call, job, one, wanted)
    if event:
        controller.apply_and_commit(event)
    return await show(controller, call) | {"retried": count}


def _retrying(
    controller: Controller, call: Call, job: Job, one: Task | None, wanted: Sequence[State]
) -> tuple[events.Retried | None, int]:
    """Return the event that runs the tasks in these states again, if there are any, and their number."""
    tasks: Iterable[Task] = [one] if one else (t for s in wanted for t in controller.store.tasks(job.id, s))
    tasks = [task for task in tasks if task.state in wanted]
    skipped: list[int] | None = None if one is None and "cancelled" in wanted else []
    if tasks and array_indices.contains(job.skipped, tasks[0].index):
        tasks, skipped = [], [tasks[0].index]
    if not (count := len(tasks) + (array_indices.count(job.skipped) if skipped is None else len(skipped))):
        return None, 0
    check_open(controller)
    check_mpi(controller, job.spec)
    user_lookup.refresh(controller, [job.user])
    outcomes, states = outcomes_awaited(controller, job.spec, False), states_awaited(controller, job.spec)
    return events.Retried(job, tasks, skipped, outcomes, call.caller.admin, states), count


async def requeue(controller: Controller, call: Call) -> View:
    ref = parse_ref(call.target)
    job, one = controller.resolve(ref)
    ended, _ = _retrying(controller, call, job, one, _FINISHED)
    hold = _holding(call, job, ref, True) if call.flag("hold") else None
    reason = f"it was requeued by {call.caller.name}"
    controller.apply_and_commit(events.Requeued(job.id, ref.task, reason, ended, hold))
    return await show(controller, call)


async def update(controller: Controller, call: Call) -> View:
    job = _whole_job(controller, call)
    spec, options = job.spec, dict(call.fields)
    if (annotations := options.pop("annotations", None)) is not None:
        if not isinstance(annotations, dict):
            raise BadRequest("annotations must be an object")
        kept = {key: value for key, value in (spec.annotations | annotations).items() if value != ""}
        spec = replace(spec, annotations=parse_annotations(kept))
    states = None
    if (dependencies := options.pop("dependencies", None)) is not None:
        spec = with_only_conditions(spec, dependencies)
        states = states_awaited(controller, spec)
    if options or (annotations is None and dependencies is None):
        spec = update_spec(spec, with_begin_parsed(options, controller.clock.now()))
    if spec.needs.reservation != job.spec.needs.reservation:
        check_may_use(controller, spec, job.user)
    if call.fields.get("priority") is not None:
        spec = replace(spec, modest=not call.caller.admin)
    if (spec.time_limit, spec.grace) != (job.spec.time_limit, job.spec.grace):
        spec = within_rules(controller, spec, call.caller, new=False)
    binding = [name for name, value in call.fields.items() if value is not None and _binds(call, job)]
    auto = auto_share(spec, controller.store.command(job.id), partial(controller.store.line, job.id))
    controller.apply_and_commit(events.Updated(job, spec, call.caller.admin, binding, auto, states))
    return await show(controller, call)


async def hold(controller: Controller, call: Call, held: bool = True) -> View:
    ref = parse_ref(call.target)
    job, _ = controller.resolve(ref)
    if job.restored and not held and not call.caller.admin:
        raise Denied(
            f"job {job.id} is held since the store was restored, so only an administrator resumes it"
        )
    controller.apply_and_commit(_holding(call, job, ref, held))
    return await show(controller, call)


async def resume(controller: Controller, call: Call) -> View:
    return await hold(controller, call, held=False)


def _holding(call: Call, job: Job, ref: Ref, held: bool) -> events.Held:
    return events.Held(job.id, held, call.caller.admin, _binds(call, job), ref.task)


def _binds(call: Call, job: Job) -> bool:
    """Say whether the call is an administrator's on another user's job, which that user may not undo."""
    return call.caller.admin and call.caller.name != job.user


def _whole_job(controller: Controller, call: Call) -> Job:
    ref = parse_ref(call.target)
    if ref.task is not None:
        raise BadRequest(f"one task cannot be updated, only all of job {ref.job}")
    return controller.job(ref.job)
