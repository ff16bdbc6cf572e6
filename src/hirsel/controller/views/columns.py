"""These are the columns of the compact listing. Only those that a caller names are worked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import cpus, slice_view
from hirsel.controller.views.rows import Row
from hirsel.controller.views.steps import step_views
from hirsel.model.jobs.array_indices import format_runs
from hirsel.model.records import Attempt, Exit, Placement
from hirsel.model.text import readable
from hirsel.scheduling.dispatch.causes import ending_cause, waiting_cause
from hirsel.scheduling.dispatch.explain import attempt_status, estimated_start

Column = Callable[[Controller, Row], Any]

ANNOTATION = "annotations."
"""A column of this prefix and a key holds that annotation."""
_SHARED_ANNOTATIONS = {
    f"{ANNOTATION}slurm.{key}"
    for key in (
        *("command", "partition", "account", "qos", "constraint", "dependency", "nice", "nodes", "ntasks"),
        *("ntasks_per_node", "cpus_per_task", "gpus_per_task", "gres", "gpus", "mem", "mem_per_cpu"),
    )
}
"""These say what a job asks for, which every user may see. Any other annotation is its owner's."""


def _attempt(row: Row) -> Attempt | None:
    """Return the attempt that runs, or that the task ended with."""
    task = row.task
    return task.attempts[-1] if task and task.attempts and row.state != "queued" else None


def _of_attempt(value: Callable[[Attempt], Any]) -> Column:
    return lambda _, row: value(attempt) if row.task and (attempt := _attempt(row)) else None


def _held(value: Callable[[Placement], int]) -> Column:
    return _of_attempt(lambda attempt: sum(value(rank.place) for rank in attempt.ranks))


def _exits(attempt: Attempt) -> list[Exit]:
    return [rank.exit for rank in attempt.ranks if rank.exit]


def _signal(attempt: Attempt) -> int | None:
    return next((exit.signal for exit in _exits(attempt) if exit.code == attempt.exit_code), None)


def _cause(controller: Controller, row: Row) -> str | None:
    task = row.task
    if task and task.under_way:
        return "stopping" if task.attempt.halt else "starting" if row.state == "queued" else None
    if row.state == "queued":
        return waiting_cause(controller.pool.state, row.job, row.held)
    return ending_cause(task) if task else None


def _reason(controller: Controller, row: Row) -> str | None:
    task = row.task
    if task and task.under_way:
        return attempt_status(controller.view, task)
    if row.state == "queued":
        index = task.index if task else row.runs[0][0] if row.runs else None
        return controller.pool.why_waiting(row.job.id, index)
    return task.reason if task else row.job.cancel_reason


def _rank_nodes(controller: Controller, row: Row) -> list[str] | None:
    attempt = row.task and _attempt(row)
    return [controller.view.nodes[rank.place.node].name for rank in attempt.ranks] if attempt else None


def _rank_holdings(controller: Controller, row: Row) -> list[dict[str, Any]] | None:
    """Return each rank's RAM, and the indices of its cards."""
    if (attempt := _attempt(row)) is None:
        return None
    return [
        {
            "memory_bytes": place.memory_bytes,
            "cards": [
                slice_view(lease, controller.view.nodes[place.node])["index"] for lease in place.leases
            ],
        }
        for place in (rank.place for rank in attempt.ranks)
    ]


def _estimated_start(controller: Controller, row: Row) -> float | None:
    return estimated_start(controller.view, row.job.id) if row.state == "queued" else None


_SHARED: dict[str, Column] = {
    "job": lambda _, row: row.job.id,
    "index": lambda _, row: row.task.index if row.task and row.job.spec.array else None,
    "indices": lambda _, row: row.runs and format_runs(row.runs),
    "last_index": lambda _, row: (runs := row.job.spec.array) and range(*runs[-1])[-1],
    "name": lambda _, row: row.job.spec.name,
    "user": lambda _, row: row.job.user,
    "state": lambda _, row: row.state,
    "cause": _cause,
    "attempts": lambda _, row: len(row.task.attempts) if row.task else 0,
    "submitted_at": lambda _, row: row.job.submitted_at,
    "started_at": _of_attempt(lambda attempt: attempt.started_at),
    "ended_at": lambda _, row: row.task.ended_at if row.task else row.job.ended_at,
    "estimated_start": _estimated_start,
    "exit_code": _of_attempt(lambda attempt: attempt.exit_code),
    "signal": _of_attempt(_signal),
    "rank_nodes": _rank_nodes,
    "rank_holdings": _rank_holdings,
    "held_millicpus": _held(lambda place: place.millicpus),
    "held_memory_bytes": _held(lambda place: place.memory_bytes),
    "held_gpus": _held(lambda place: len(place.leases)),
    "peak_ram_bytes": _of_attempt(
        lambda x: max((e.peak_ram_bytes or 0 for e in _exits(x)), default=0) or None
    ),
    "cpu_seconds": _of_attempt(lambda x: sum(e.cpu_seconds or 0 for e in _exits(x)) or None),
    "ranks": lambda _, row: row.job.spec.needs.ranks,
    "nodes": lambda _, row: row.job.spec.needs.nodes,
    "cpus": lambda _, row: cpus(row.job.spec.needs.millicpus),
    "memory_bytes": lambda _, row: row.job.spec.needs.memory_bytes,
    "gpus": lambda _, row: gpu.cards if (gpu := row.job.spec.needs.gpu) else 0,
    "on": lambda _, row: list(row.job.spec.needs.on),
    "exclude": lambda _, row: list(row.job.spec.needs.exclude),
    "reservation": lambda _, row: (number := row.job.spec.needs.reservation) and f"R{number}",
    "time": lambda _, row: row.job.spec.time_limit,
    "begin": lambda _, row: row.job.spec.begin,
    "priority": lambda _, row: row.job.spec.priority,
    "max_parallel": lambda _, row: row.job.spec.max_parallel,
    "requeue": lambda _, row: row.job.spec.requeue,
    "awaits_success": lambda _, row: [other for other in row.job.spec.after if other in row.job.awaiting],
    "awaits_end": lambda _, row: [other for other in row.job.spec.after_any if other in row.job.awaiting],
    "after_failure": lambda _, row: list(row.job.spec.after_failure),
    "unmet": lambda _, row: [[x.event, x.job, x.task, x.delay] for x in row.job.unmet],
    "any_condition": lambda _, row: row.job.spec.any_condition,
    "after_each": lambda _, row: list(row.job.spec.after_each),
}
_OWN: dict[str, Column] = {
    "reason": _reason,
    "steps": lambda controller, row: (x := _attempt(row)) and step_views(controller, row.job.id, x),
    "cwd": lambda controller, row: readable(controller.store.command(row.job.id).cwd),
    "command": lambda controller, row: [readable(x) for x in controller.store.command(row.job.id).argv],
}
"""These are null in the rows of other users' jobs."""
NAMES = (*_SHARED, *_OWN)


def column(controller: Controller, name: str, rows: Sequence[Row], viewer: str | None) -> list[Any]:
    """Return one value for each row. `viewer` is the caller, unless that is an administrator."""
    if name.startswith(ANNOTATION):
        key = name.removeprefix(ANNOTATION)
        values = [row.job.spec.annotations.get(key) for row in rows]
    else:
        value = _SHARED.get(name) or _OWN[name]
        values = [value(controller, row) for row in rows]
    if viewer is None or name in _SHARED or name in _SHARED_ANNOTATIONS:
        return values
    return [each if row.job.user == viewer else None for each, row in zip(values, rows, strict=True)]
