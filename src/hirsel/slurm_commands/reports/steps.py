"""This module adds rows for a job's steps, of which the first is its batch script."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from hirsel.model.jobs.job_ids import Ref
from hirsel.slurm_commands.reports.options import Named
from hirsel.slurm_commands.reports.states import FAILURES
from hirsel.slurm_commands.reports.table import Table

NEEDED = ("steps", "slurm_command", "rank_nodes", "started_at", "state", "cause", "held_millicpus", "signal")
"""A table must have these columns to be given its steps."""
_SHARED_BY_NODES = ("held_millicpus", "held_memory_bytes", "held_gpus")


def with_steps(table: Table) -> Table:
    """Return a table in which each row is followed by those of its steps."""
    rows = [(at, changes) for at in range(len(table)) for changes in ({}, *_steps_of(table, at))]
    columns = table.rows_at([at for at, _ in rows]).columns
    for position, (_, changes) in enumerate(rows):
        for name in changes.keys() & columns.keys():
            columns[name][position] = changes[name]
    return Table(columns)


def running_steps(table: Table, named: Collection[Named]) -> Table:
    """Return the running steps of these jobs, with each script after its other steps, as in Slurm."""
    table = with_steps(table).where("state", ("running",))
    table = table.where(lambda job, index, step: step is not None and is_named(named, job, index, step))
    return table.rows_at(table.order(("job", False), ("index", False), (lambda step: step == "batch", False)))


def is_named(named: Collection[Named], job: int, index: int | None, step: str | None) -> bool:
    """Say whether a row is wanted. A job's own row is, unless only steps of it are named."""
    forms = (Named(Ref(job, task), each) for task in (index, None) for each in (step, None))
    return not named or any(form in named for form in forms)


def _steps_of(table: Table, at: int) -> Iterator[dict[str, Any]]:
    """Yield, for each step, the columns in which it differs from its job."""
    if table["started_at"][at] is None:
        return
    if table["slurm_command"][at] in ("sbatch", None):
        nodes = table["rank_nodes"][at]
        first = nodes.count(nodes[0])
        held = {
            name: table[name][at] * first // len(nodes) for name in _SHARED_BY_NODES if name in table.columns
        }
        script = {"step": "batch", "name": "batch", "rank_nodes": nodes[:1], "slurm_ntasks": "1"} | held
        cause, killed = table["cause"][at], table["state"][at] == "failed" and table["signal"][at]
        stopped = cause in ("time_limit", "preempted") or (killed and cause not in FAILURES)
        yield script | ({"state": "cancelled", "cause": None} if stopped else {})
    for step in table["steps"][at] or ():
        yield {
            name: step[name] for name in ("name", "state", "started_at", "ended_at", "exit_code", "signal")
        } | {
            "step": str(step["number"]),
            "cause": None,
            "submitted_at": step["started_at"],
            "rank_nodes": step["nodes"],
            "slurm_ntasks": str(step["tasks"]),
            "held_millicpus": step["cpus"] * 1000,
            "held_gpus": step["gpus"],
            "held_memory_bytes": 0,
            "peak_ram_bytes": None,
            "cpu_seconds": None,
        }
