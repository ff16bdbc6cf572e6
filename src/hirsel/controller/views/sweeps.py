"""These views show a sweep's parameters, and what its tasks reported."""

from __future__ import annotations

from functools import partial
from typing import Any

from hirsel.controller.controller import Controller
from hirsel.controller.views.live_usage import readings_of
from hirsel.model.jobs import grids
from hirsel.model.jobs.spec import Command, Sweep
from hirsel.model.records import Job, Task, run_seconds
from hirsel.model.text import readable


def sweep_view(controller: Controller, job: Job, command: Command, task: Task | None) -> dict[str, Any]:
    """Return the fields that describe a whole sweep, or one task's own arguments and results."""
    view: dict[str, Any] = {}
    if task is None:
        if sweep := command.sweep:
            rows = job.size // grids.combinations(sweep.axes)
            view["sweep"] = [{"name": name, "count": rows, "values": None} for name in sweep.columns]
            view["sweep"] += [
                {"name": x.name, "count": x.size, "values": grids.describe(x)} for x in sweep.axes
            ]
        return view
    if job.spec.array is not None:
        line = controller.store.line(job.id, task.index) if command.each_line else None
        row = partial(controller.store.line, job.id)
        parameters = grids.Parameters(command.sweep, row, bytes).of(task.index) if command.sweep else {}
        view["arguments"] = list(map(readable, command.arguments(task.index, line, parameters)))
        if command.sweep:
            view["parameters"] = {name: readable(value) for name, value in parameters.items()}
    if task.results and task.results.values:
        view["results"] = task.results.values
    return view


class ResultRows:
    """This makes the rows of one job's table. A task's time and peaks are those of its latest attempt."""

    def __init__(self, controller: Controller, job: Job) -> None:
        command = controller.store.command(job.id)
        sweep = command.sweep or Sweep(("line",) if command.each_line else ())
        self.parameter_names = sweep.names
        self._parameters = grids.Parameters(sweep, partial(controller.store.line, job.id), readable)
        self._job, self._view, self._now = job, controller.view, controller.clock.now()
        self._is_array = job.spec.array is not None

    def of(self, task: Task) -> dict[str, Any]:
        seconds = warning = None
        ram = gpu = 0
        if task.attempts and task.state != "queued":
            attempt = task.attempts[-1]
            warning = attempt.warnings.get("results")
            if (exact := run_seconds(self._job, task, self._now)) is not None:
                seconds = int(exact * 1000) / 1000
            for rank in attempt.ranks:
                if rank.peak_gpu_bytes:
                    gpu = max(gpu, rank.peak_gpu_bytes)
                if rank.exit and rank.exit.peak_ram_bytes:
                    ram = max(ram, rank.exit.peak_ram_bytes)
            if attempt.ended_at is None:
                ram = max([ram, *(use.peak_ram_bytes for use in readings_of(self._view, attempt).values())])
        return {
            "id": f"{task.job}.{task.index}" if self._is_array else str(task.job),
            "index": task.index if self._is_array else None,
            "state": task.state,
            "attempt": len(task.attempts),
            "parameters": self._parameters.of(task.index),
            "values": task.results.values if task.results else {},
            "run_seconds": seconds,
            "peak_ram_bytes": ram or None,
            "peak_gpu_memory_bytes": gpu or None,
            "warning": warning,
        }
