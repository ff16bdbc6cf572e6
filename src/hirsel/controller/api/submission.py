"""This handler takes a new job into the pool."""

from __future__ import annotations

from collections.abc import Awaitable

from msgspec.structs import replace

from hirsel.controller.api.admission import (
    auto_share,
    check_open,
    outcomes_awaited,
    states_awaited,
    within_rules,
)
from hirsel.controller.api.authorization import check_is_own
from hirsel.controller.api.reservations import check_may_use
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.home.job_folders import new_tag
from hirsel.model.errors import BadRequest, NotFound
from hirsel.model.jobs.launchers import launcher_warnings
from hirsel.model.jobs.notify import DEFAULT_EVENTS
from hirsel.model.jobs.submission import Submission, parse_submission
from hirsel.scheduling.lifecycle.retries import has_checkpoint
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call, Caller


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
        check_open(controller)
        if submission.spec.after or submission.spec.after_any or submission.resume_from:
            controller.flush()
        submission = _with_earlier_folder(controller, submission, caller)
        submission = submission._replace(command=replace(submission.command, tag=new_tag()))
        spec = within_rules(controller, replace(submission.spec, modest=not caller.admin), caller, new=True)
        if spec.needs.keeper and not caller.owner:
            spec = replace(
                spec, needs=replace(spec.needs, keeper=replace(spec.needs.keeper, user=caller.name))
            )
        check_may_use(controller, spec, caller.name)
        job_id = controller.last_job + 1
        event = events.Submitted(
            job_id, caller.name, spec, outcomes_awaited(controller, spec, True), submission.held
        )
        event.states = states_awaited(controller, spec)
        event.auto = auto_share(spec, submission.command, (submission.lines or []).__getitem__)
        controller.apply_and_commit(event, (job_id, submission))
        if spec.tied:
            controller.tethers[job_id] = None
    spec, argv = submission.spec, submission.command.argv
    warnings = [] if spec.launcher or spec.batch else launcher_warnings(argv, spec.needs)
    return {"id": str(job_id), "warnings": [*warnings, *submission.warnings]}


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
