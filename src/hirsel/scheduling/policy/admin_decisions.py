"""These rules keep a user from undoing what an administrator has done to the user's job.

Each function raises if the request is not allowed, and otherwise returns the job's decisions after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.errors import Denied
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Job
from hirsel.model.units import format_cpus, format_duration, format_size
from hirsel.model.users import AdminDecisions
from hirsel.scheduling.state import events

_NONE = AdminDecisions()


class _Amount(NamedTuple):
    """An option whose values are ordered, so that a user may choose less than an administrator set."""

    noun: str
    of: Callable[[JobSpec], float]
    format: Callable[[float], str] = "{:.0f}".format


_AMOUNTS = {
    "time": _Amount("time limit", lambda spec: spec.time_limit or math.inf, format_duration),
    "grace": _Amount("grace time", lambda spec: spec.grace, format_duration),
    "priority": _Amount("priority", lambda spec: spec.priority),
    "retries": _Amount("retries", lambda spec: spec.retries or 0),
    "max_parallel": _Amount("--max-parallel", lambda spec: spec.max_parallel or math.inf),
    "cpus": _Amount("CPUs", lambda spec: spec.needs.millicpus, lambda n: format_cpus(int(n))),
    "mem": _Amount("RAM", lambda spec: spec.needs.memory_bytes, lambda n: format_size(int(n))),
}
_CHOICES: dict[str, Callable[[JobSpec], object]] = {
    "gpu": lambda spec: bool(spec.auto) or spec.needs.gpu,
    "isolated": lambda spec: spec.needs.gpu and spec.needs.gpu.isolated,
    "gpu_model": lambda spec: spec.needs.models,
    "device_policy": lambda spec: spec.needs.device_policy,
    "on": lambda spec: spec.needs.on,
    "exclude": lambda spec: spec.needs.exclude,
    "requeue_at_limit": lambda spec: spec.requeue_at_limit,
    "begin": lambda spec: spec.begin,
    "reservation": lambda spec: spec.needs.reservation,
    "preemptible": lambda spec: spec.preemptible,
}


def after_cancel(job: Job, event: events.Cancelled) -> AdminDecisions | None:
    if not event.binding:
        return job.decisions
    before = job.decisions or _NONE
    if event.index is None:
        return replace(before, cancelled=True)
    return replace(before, cancelled_tasks=before.cancelled_tasks | {event.index})


def after_hold(job: Job, event: events.Held) -> AdminDecisions | None:
    before = job.decisions or _NONE
    if event.held:
        return replace(before, held=True) if event.binding else job.decisions
    if before.held and not event.by_admin:
        raise Denied(f"an administrator has held job {job.id}, so only an administrator can resume it")
    others = event.index is not None and (job.held or bool(job.held_tasks - {event.index}))
    return _unless_empty(replace(before, held=before.held and others))


def after_retry(job: Job, event: events.Retried) -> AdminDecisions | None:
    if (before := job.decisions) is None:
        return None
    named = {*(task.index for task in event.tasks), *(event.skipped or ())}
    revived = {
        index
        for index in before.cancelled_tasks
        if index in named or (event.skipped is None and array_indices.contains(job.skipped, index))
    }
    if event.by_admin:
        # What is retried later stays the administrator's to allow, while any task is still cancelled.
        again = sum(task.state == "cancelled" for task in event.tasks)
        again += array_indices.count(job.skipped) if event.skipped is None else len(event.skipped)
        cancelled, held = before.cancelled and again < job.cancelled, before.held and job.held
        tasks = before.cancelled_tasks - revived
        return _unless_empty(replace(before, held=held, cancelled=cancelled, cancelled_tasks=tasks))
    if before.cancelled:
        raise Denied(f"an administrator cancelled job {job.id}, so only an administrator can retry it")
    if revived:
        raise Denied(
            f"an administrator cancelled task {job.id}.{min(revived)}, so only an administrator can retry it"
            "\nThe other tasks can be retried by their ids, or with --failed."
        )
    return before


def after_update(job: Job, new: JobSpec, event: events.Updated) -> AdminDecisions | None:
    before = job.decisions or _NONE
    if event.by_admin:
        ceilings = {name: _AMOUNTS[name].of(new) for name in event.binding if name in _AMOUNTS}
        fixed = before.fixed | (_CHOICES.keys() & event.binding)
        return _unless_empty(replace(before, ceilings=before.ceilings | ceilings, fixed=frozenset(fixed)))
    for name, ceiling in before.ceilings.items():
        if (amount := _AMOUNTS[name]).of(new) > max(ceiling, amount.of(job.spec)):
            raise Denied(
                f"an administrator has set the {amount.noun} of job {job.id} to {amount.format(ceiling)}, "
                "so only an administrator can raise it beyond that"
            )
    for name in sorted(before.fixed):
        if _CHOICES[name](new) != _CHOICES[name](job.spec):
            raise Denied(
                f"an administrator has set the --{name.replace('_', '-')} of job {job.id}, "
                "so only an administrator can change it"
            )
    return job.decisions


def _unless_empty(decisions: AdminDecisions) -> AdminDecisions | None:
    return None if decisions == _NONE else decisions
