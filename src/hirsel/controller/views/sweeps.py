"""These views show a sweep's parameters, and what its tasks reported."""

from __future__ import annotations

from typing import Any

from hirsel.controller.controller import Controller
from hirsel.controller.views.live_usage import readings_of
from hirsel.model.jobs import grids
from hirsel.model.jobs.spec import Command
from hirsel.model.records import Job, Task
from hirsel.model.text import readable


def sweep_view(controller: Controller, job: Job, command: Command, task: Task | None) -> dict[str, Any]:
    """Return the fields that describe a whole sweep, or one task's own arguments and results."""
    view: dict[str, Any] = {}
    if task is None:
        if sweep := command.sweep:
            rows = grids.row_of(sweep, job.size)
            view["sweep"] = [{"name": name, "count": rows, "values": None} for name in sweep.columns]
            view["sweep"] += [
                {"name": x.name, "count": x.size, "values": grids.describe(x)} for x in sweep.axes
            ]
        return view
    if job.spec.array is not None:
        line = controller.store.line(job.id, task.index) if command.each_line else None
        parameters = controller.store.parameters(job.id, command.sweep, task.index) if command.sweep else {}
        view["arguments"] = list(map(readable, command.arguments(task.index, line, parameters)))
        if command.sweep:
            view["parameters"] = {name: readable(value) for name, value in parameters.items()}
    if task.results and task.results.values:
        view["results"] = task.results.values
    return view


def parameter_names(command: Command) -> tuple[str, ...]:
    return command.sweep.names if command.sweep else ("line",) if command.each_line else ()


def result_row(controller: Controller, job: Job, command: Command, task: Task, now: float) -> dict[str, Any]:
    """Return one task's row. Its time and its peaks are those of its latest attempt, as in its own view."""
    parameters: dict[str, bytes] = {}
    if command.sweep:
        parameters = controller.store.parameters(job.id, command.sweep, task.index)
    elif command.each_line:
        parameters = {"line": controller.store.line(job.id, task.index)}
    seconds = warning = None
    ram = gpu = 0
    if task.attempts and task.state != "queued":
        attempt = task.attempts[-1]
        warning = attempt.warnings.get("results")
        if attempt.started_at is not None:
            seconds = round(max(0.0, (attempt.ended_at or now) - attempt.started_at), 3)
        for rank in attempt.ranks:
            gpu = max(gpu, rank.peak_gpu_bytes or 0)
            ram = max(ram, (rank.exit and rank.exit.peak_ram_bytes) or 0)
        if attempt.ended_at is None:
            ram = max([ram, *(use.peak_ram_bytes for use in readings_of(controller.view, attempt).values())])
    return {
        "id": str(job.id) if job.spec.array is None else f"{job.id}.{task.index}",
        "state": task.state,
        "attempt": len(task.attempts),
        "parameters": {name: readable(value) for name, value in parameters.items()},
        "values": task.results.values if task.results else {},
        "run_seconds": seconds,
        "peak_ram_bytes": ram or None,
        "peak_gpu_memory_bytes": gpu or None,
        "warning": warning,
    }
