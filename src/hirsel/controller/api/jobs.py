"""These handlers submit, list and control jobs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from hirsel.controller import user_lookup
from hirsel.controller.api.authorization import check_is_own
from hirsel.controller.api.reservations import check_may_use
from hirsel.controller.controller import Controller
from hirsel.controller.views.disks import full_disk_refusal
from hirsel.controller.views.jobs import View, view_of
from hirsel.home.disks import shortage
from hirsel.home.job_folders import new_tag
from hirsel.model.batch.submission import with_only_conditions
from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound, StoreFailed, Unavailable
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.factors import factors_of
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.jobs.launchers import launcher_warnings
from hirsel.model.jobs.notify import DEFAULT_EVENTS
from hirsel.model.jobs.options import update_spec
from hirsel.model.jobs.program_names import program_name
from hirsel.model.jobs.signals import check_timed_signal
from hirsel.model.jobs.spec import AUTO, AutoShare, Command, JobSpec
from hirsel.model.jobs.submission import Submission, parse_annotations, parse_submission
from hirsel.model.mpi import MPI_IS_OFF
from hirsel.model.records import Job, State, Task
from hirsel.model.times import with_begin_parsed
from hirsel.model.units import format_duration
from hirsel.scheduling.lifecycle.conditions import subjects
from hirsel.scheduling.lifecycle.retries import has_checkpoint
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call, Caller

_FINISHED: tuple[State, ...] = ("succeeded", "failed", "cancelled")


def submit(controller: Controller, call: Call) -> View | Awaitable[View]:
    submission = parse_submission(call.fields, controller.clock.now())
    caller = call.caller
    if not caller.owner:
        command = replace(submission.command, user=caller.name)
        submission = submission._replace(
            command=command, token=submission.token and f"{caller.name} {submission.token}"
        )
    if bool(call.fields.get("options", {}).get("snapshot")) != bool(submission.command.snapshot):
        raise BadRequest(
            "the option snapshot goes together with the field snapshot, which names a stored one"
        )
    if submission.command.notify or submission.command.snapshot:
        return _accept_after_checks(controller, submission, caller)
    return _accept(controller, submission, caller)


async def _accept_after_checks(controller: Controller, submission: Submission, caller: Caller) -> View:
    if submission.command.notify:
        await controller.url_checker.check(submission.command.user, submission.command.notify, "--notify")
    if (snapshot := submission.command.snapshot) and not await controller.snapshots.has(
        caller.name, snapshot.id
    ):
        raise NotFound(f"{caller.name} has no snapshot {snapshot.id} in this pool")
    answer, policy = _accept(controller, submission, caller), controller.view.policy
    chose_idle = "idle" in submission.spec.notify_on and submission.spec.notify_on != DEFAULT_EVENTS
    if chose_idle and not (policy.idle_warn or policy.idle_end):
        answer["warnings"].append("this pool has no idle_warn, so --notify-on idle will tell you nothing")
    return answer


def _accept(controller: Controller, submission: Submission, caller: Caller) -> View:
    job_id = controller.store.job_with_token(submission.token) if submission.token else None
    if job_id is None:
        _check_open(controller)
        if submission.spec.after or submission.spec.after_any or submission.resume_from:
            controller.flush()
        submission = _with_earlier_folder(controller, submission, caller)
        submission = submission._replace(command=replace(submission.command, tag=new_tag()))
        spec = _within_rules(controller, replace(submission.spec, modest=not caller.admin), caller, new=True)
        if spec.needs.keeper and not caller.owner:
            spec = replace(
                spec, needs=replace(spec.needs, keeper=replace(spec.needs.keeper, user=caller.name))
            )
        check_may_use(controller, spec, caller.name)
        job_id = controller.last_job + 1
        event = events.Submitted(
            job_id, caller.name, spec, _outcomes(controller, spec, True), submission.held
        )
        event.states = _states(controller, spec)
        event.auto = _auto_share(spec, submission.command, (submission.lines or []).__getitem__)
        controller.apply_and_commit(event, (job_id, submission))
        if spec.tied:
            controller.tethers[job_id] = None
    spec, argv = submission.spec, submission.command.argv
    warnings = [] if spec.launcher or spec.batch else launcher_warnings(argv, spec.needs)
    return {"id": str(job_id), "warnings": [*warnings, *submission.warnings]}


def _auto_share(spec: JobSpec, command: Command, row: Callable[[int], bytes]) -> AutoShare | None:
    if not spec.needs.gpu or spec.needs.gpu.offering != AUTO:
        return None
    tasks = array_indices.count(spec.array or [])
    factors = factors_of(command.sweep, tasks, row) if command.sweep else ()
    return AutoShare(program_name(command), factors=factors)


def _check_mpi(controller: Controller, spec: JobSpec) -> None:
    if spec.needs.mpi and not controller.allows_mpi:
        raise Denied(MPI_IS_OFF)


def _within_rules(controller: Controller, spec: JobSpec, caller: Caller, new: bool) -> JobSpec:
    _check_mpi(controller, spec)
    if spec.grace > controller.settings.max_grace and not caller.admin:
        raise BadRequest(
            f"the longest grace time in this pool is {format_duration(controller.settings.max_grace)}"
        )
    default, longest = controller.settings.default_time, controller.settings.max_time
    if new and spec.time_limit is None and not spec.endless:
        spec = replace(spec, time_limit=default or longest)
    if longest and (spec.time_limit or math.inf) > longest and not (caller.admin and not new):
        raise BadRequest(f"the longest time limit in this pool is {format_duration(longest)}")
    if new and spec.requeue_at_limit and spec.time_limit is None:
        raise BadRequest("--requeue-at-limit needs a time limit, and the job has none; give it --time")
    # A limit may be lifted later, and the signal goes with it. Slurm takes a signal with no limit.
    if (new and not spec.batch) or spec.time_limit is not None:
        check_timed_signal(spec.signal, spec.time_limit)
    return spec


def _with_earlier_folder(controller: Controller, submission: Submission, caller: Caller) -> Submission:
    if (ref := submission.resume_from) is None:
        return submission
    job, task = controller.resolve(ref)
    check_is_own(caller._replace(admin=False), job)
    if (job.spec.array is not None and ref.task is None) != (submission.spec.array is not None):
        raise BadRequest(f"--resume-from {ref}: an array resumes from a whole array, and only an array does")
    if task and job.outcome and not any(map(has_checkpoint, controller.lineage(task))):
        raise BadRequest(
            f"--resume-from {ref}: that job has saved no checkpoint; if it keeps files of its own, "
            "name their folder with --checkpoint-dir"
        )
    folder = controller.store.command(job.id).checkpoints(job.id, ref.task)
    command = replace(submission.command, checkpoint_dir=folder, resume_from=(ref.job, ref.task))
    return submission._replace(command=command)


def _check_open(controller: Controller) -> None:
    if problem := shortage(controller.home.path):
        raise StoreFailed(full_disk_refusal(controller, problem))
    if controller.pool.state.closing:
        raise Unavailable("the pool is going down")


def _outcomes(controller: Controller, spec: JobSpec, must_exist: bool) -> dict[int, State]:
    find = controller.job if must_exist else controller.store.job
    others = (find(other) for other in spec.after + spec.after_any)
    return {job.id: job.outcome for job in others if job and job.outcome}


def _states(controller: Controller, spec: JobSpec) -> dict[Ref, State]:
    """Return the state of each job and task that the job's conditions name, and that exists."""
    states: dict[Ref, State] = {}
    jobs: dict[int, Job] = {}
    for ref in subjects(spec):
        with contextlib.suppress(NotFound):
            job = jobs[ref.job] = jobs.get(ref.job) or controller.job(ref.job)
            states[ref] = (
                (job.outcome or "queued") if ref.task is None else controller.task(job, ref.task).state
            )
    return states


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
    _check_open(controller)
    _check_mpi(controller, job.spec)
    user_lookup.refresh(controller, [job.user])
    outcomes, states = _outcomes(controller, job.spec, False), _states(controller, job.spec)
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
        states = _states(controller, spec)
    if options or (annotations is None and dependencies is None):
        spec = update_spec(spec, with_begin_parsed(options, controller.clock.now()))
    if spec.needs.reservation != job.spec.needs.reservation:
        check_may_use(controller, spec, job.user)
    if call.fields.get("priority") is not None:
        spec = replace(spec, modest=not call.caller.admin)
    if (spec.time_limit, spec.grace) != (job.spec.time_limit, job.spec.grace):
        spec = _within_rules(controller, spec, call.caller, new=False)
    binding = [name for name, value in call.fields.items() if value is not None and _binds(call, job)]
    auto = _auto_share(spec, controller.store.command(job.id), partial(controller.store.line, job.id))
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
