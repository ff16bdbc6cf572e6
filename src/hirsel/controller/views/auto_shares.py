"""These views say what share `--gpu auto` chose, and what would have done for a job that chose its own."""

from __future__ import annotations

from typing import Any

from hirsel.model.records import Job, Task
from hirsel.model.units import GIB, format_size
from hirsel.scheduling.lifecycle.auto_shares import why_larger
from hirsel.scheduling.lifecycle.overruns import why_unattributed
from hirsel.scheduling.state.pool_state import PoolView

_SMALL_PART = 0.5


def share_view(state: PoolView, job: Job, task: Task | None) -> dict[str, Any]:
    if job.spec.auto:
        share, reason = _chosen(state, job, task)
        return {"auto_share": {"program": job.spec.auto.program, "share": share, "reason": reason}}
    if job.gpu_fit and job.outcome == "succeeded" and job.gpu_fit[0] <= job.gpu_fit[1] * _SMALL_PART:
        enough, held = job.gpu_fit
        return {
            "advice": f"--gpu {enough // GIB}GB would have done{' for every task' * (job.size > 1)}, "
            f"in place of {format_size(held)}; --gpu auto finds the size by itself"
        }
    return {}


def _chosen(state: PoolView, job: Job, task: Task | None) -> tuple[str, str]:
    assert job.spec.auto is not None
    usual = job.spec.auto.usual.describe().removesuffix(" on one card")
    if task and task.attempts and (task.under_way or task.state != "queued"):
        attempt = task.attempt
        if not (leases := attempt.ranks[0].place.leases):
            return "no GPU", "none was free"
        reason = attempt.share_reason or "it started before the job had --gpu auto"
        if why := why_unattributed(attempt):
            reason += f"; its own use cannot be attributed, so nothing is learnt from it: {why}"
        return format_size(leases[0].memory_bytes), reason
    entry = state.jobs.get(job.id)
    if task and entry and entry.next_share and task.least_gpu_bytes > entry.next_share.usual_bytes:
        return format_size(task.least_gpu_bytes), why_larger(task)
    if task and entry and entry.sweep_runs and job.fresh and task.index != job.fresh[0][0]:
        return "not chosen yet", "it may depend on this task's parameters"
    return usual, job.spec.auto.reason
