"""These functions check a job that is submitted, retried or updated, and look up what its event needs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

from msgspec.structs import replace

from hirsel.controller.controller import Controller
from hirsel.controller.views.disks import full_disk_refusal
from hirsel.home.disks import shortage
from hirsel.model.errors import BadRequest, Denied, NotFound, StoreFailed, Unavailable
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.factors import factors_of
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.program_names import program_name
from hirsel.model.jobs.signals import check_timed_signal
from hirsel.model.jobs.spec import AUTO, AutoShare, Command, JobSpec
from hirsel.model.mpi import MPI_IS_OFF
from hirsel.model.records import Job, State
from hirsel.model.units import format_duration
from hirsel.scheduling.lifecycle.conditions import subjects
from hirsel.transport.http_server import Caller


def auto_share(spec: JobSpec, command: Command, row: Callable[[int], bytes]) -> AutoShare | None:
    """Return the program and the parameters that `--gpu auto` goes by, if the job asks for that."""
    if not spec.needs.gpu or spec.needs.gpu.offering != AUTO:
        return None
    tasks = array_indices.count(spec.array or [])
    factors = factors_of(command.sweep, tasks, row) if command.sweep else ()
    return AutoShare(program_name(command), factors=factors)


def check_mpi(controller: Controller, spec: JobSpec) -> None:
    if spec.needs.mpi and not controller.allows_mpi:
        raise Denied(MPI_IS_OFF)


def within_rules(controller: Controller, spec: JobSpec, caller: Caller, new: bool) -> JobSpec:
    """Refuse a job that breaks the pool's settings, and give a new one the default time limit."""
    check_mpi(controller, spec)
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


def check_open(controller: Controller) -> None:
    if problem := shortage(controller.home.path):
        raise StoreFailed(full_disk_refusal(controller, problem))
    if controller.pool.state.closing:
        raise Unavailable("the pool is going down")


def outcomes_awaited(controller: Controller, spec: JobSpec, must_exist: bool) -> dict[int, State]:
    """Return the outcomes of those jobs of `--after` and `--after-any` that have ended."""
    find = controller.job if must_exist else controller.store.job
    others = (find(other) for other in spec.after + spec.after_any)
    return {job.id: job.outcome for job in others if job and job.outcome}


def states_awaited(controller: Controller, spec: JobSpec) -> dict[Ref, State]:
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
