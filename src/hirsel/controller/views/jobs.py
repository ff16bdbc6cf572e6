"""These views show jobs and tasks. A field, once released, keeps its name and its meaning."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from hirsel.controller.controller import Controller
from hirsel.controller.store.damage import DAMAGED
from hirsel.controller.views.auto_shares import share_view
from hirsel.controller.views.code import code_view, code_warnings, commit_of
from hirsel.controller.views.live_usage import live_view, readings_of
from hirsel.controller.views.servers import server_view
from hirsel.controller.views.sweeps import sweep_view
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.containers import digest_in
from hirsel.model.jobs.notify import service_of
from hirsel.model.jobs.signals import signal_name
from hirsel.model.jobs.spec import MILLION, JobSpec
from hirsel.model.records import Attempt, DeviceAssignment, Job, Progress, Rank, State, Task, card_of
from hirsel.model.screen import last_error
from hirsel.model.text import counted, readable
from hirsel.scheduling.dispatch.explain import Asked, attempt_status, estimated_start
from hirsel.scheduling.lifecycle.job_warnings import array_warnings, task_warnings
from hirsel.scheduling.lifecycle.retries import latest_saved
from hirsel.scheduling.resources.ledger import NodeLedger

View = dict[str, Any]
_MOST_FAILED_LISTED = 1000


def views_of(controller: Controller, rows: Iterable[tuple[Job, Task | None]]) -> list[View]:
    """Return the views for a listing, which shares one limit on the search for blockers."""
    asked: Asked = set()
    return [view_of(controller, job, task, asked) for job, task in rows]


def view_of(controller: Controller, job: Job, task: Task | None = None, asked: Asked | None = None) -> View:
    """Return the view of one task, or else of the whole job."""
    if task is None and job.spec.array is None:
        task = controller.task(job, 0)
    command = controller.store.command(job.id)
    view: View = {
        "id": str(job.id),
        "name": job.spec.name,
        "user": job.user,
        "state": "queued",
        "exit_code": None,
        "reason": None,
        "attempt": 0,
        "submitted_at": job.submitted_at,
        "started_at": None,
        "ended_at": None,
        "ranks": [],
        "live": None,
        "command": [readable(word) for word in command.argv],
        "cwd": readable(command.cwd),
        **code_view(command),
        **sweep_view(controller, job, command, task),
        **share_view(controller.view, job, task),
        "held": job.held or (job.restored and job.ended_at is None),
        "request": _request(job.spec),
        "estimated_start": estimated_start(controller.view, job.id),
    }
    if job.spec.annotations:
        view["annotations"] = job.spec.annotations
    if container := command.container:
        view["image"] = {
            "name": readable(container.image),
            "digest": job.image_digest or digest_in(container.image),
            "mounts": [
                {"host": readable(x.source), "inside": readable(x.target), "read_only": x.read_only}
                for x in container.mounts
            ],
        }
    if job.spec.port is not None:
        view |= {"port": job.spec.port, "server": task and server_view(controller, task)}
    if command.notify:
        view["notify"] = {
            "services": [service_of(url) for url in command.notify],
            "events": list(job.spec.notify_on),
            "problems": controller.outbox.problems(job.id, command.user, command.notify),
        }
    if task is None:
        view |= _array(controller, job, asked)
        view["warnings"] += code_warnings(controller, job, command, None)
        return view
    if job.spec.array is not None:
        view |= {"id": f"{job.id}.{task.index}", "index": task.index}
        view["held"] |= task.index in job.held_tasks
    if command.each_line:
        view["line"] = readable(controller.store.line(job.id, task.index))
    folder = command.checkpoints(job.id, None if job.spec.array is None else task.index)
    view["checkpoint_dir"] = os.path.join(controller.checkpoints_of(command.user), readable(folder))
    view |= _task(controller, job, task, asked)
    view["warnings"] += task_warnings(controller.view, job, task) + code_warnings(
        controller, job, command, task
    )
    if job.id in controller.store.damaged:
        view["warnings"] = [*view["warnings"], DAMAGED]
        if job.outcome and job.spec.array is None:
            view |= {"state": job.outcome, "reason": DAMAGED}
    return view


def task_counts(controller: Controller, job: Job) -> dict[State, int]:
    entry = controller.view.jobs.get(job.id)
    running = sum(task.state == "running" for task in entry.live.values()) if entry else 0
    return {
        "queued": job.unfinished - running,
        "running": running,
        "succeeded": job.succeeded,
        "failed": job.failed,
        "cancelled": job.cancelled,
    }


def _request(spec: JobSpec) -> View:
    needs, gpu = spec.needs, spec.auto.usual if spec.auto else spec.needs.gpu
    return {
        "gpu": gpu and "auto: " * bool(spec.auto) + gpu.describe(),
        "gpu_cards": gpu.cards if gpu and gpu.whole else None,
        "gpu_memory_bytes": gpu and gpu.memory_bytes,
        "gpu_fraction": gpu.millionths / MILLION if gpu and gpu.millionths else None,
        "gpu_profile": gpu and gpu.profile,
        "offering": gpu and gpu.offering,
        "isolated": bool(gpu and gpu.isolated),
        "gpu_model": list(needs.models),
        "device_policy": needs.device_policy,
        "cpus": cpus(needs.millicpus),
        "memory_bytes": needs.memory_bytes,
        "ranks": None if needs.each_node else needs.ranks,
        "most_ranks": needs.most_ranks,
        "nodes": needs.nodes,
        "each_node": needs.each_node,
        "on": list(needs.on),
        "exclude": list(needs.exclude),
        "share_cards": needs.share_cards,
        "mpi": needs.mpi,
        "own_dvm": spec.own_dvm,
        "launcher": spec.launcher,
        "preemptible": spec.preemptible,
        "time": spec.time_limit,
        "grace": spec.grace,
        "retries": spec.retries,
        "stall_after": spec.stall_after,
        "signal": spec.signal and signal_name(spec.signal[0]),
        "signal_before": spec.signal and spec.signal[1],
        "requeue": spec.requeue,
        "requeue_at_limit": spec.requeue_at_limit,
        "priority": spec.priority,
        "max_parallel": spec.max_parallel,
        "after": [str(other) for other in spec.after],
        "after_any": [str(other) for other in spec.after_any],
        "begin": spec.begin,
        "reservation": needs.reservation and f"R{needs.reservation}",
    }


def cpus(millicpus: int) -> float:
    return millicpus / 1000 if millicpus % 1000 else millicpus // 1000


def _array(controller: Controller, job: Job, asked: Asked | None) -> View:
    entry = controller.view.jobs.get(job.id)
    failed = controller.store.failed_indices(job.id, _MOST_FAILED_LISTED) if job.failed else []
    view: View = {
        "state": job.outcome or ("running" if entry and entry.live and job.started_at else "queued"),
        "attempt": int(job.started_at is not None),
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "array": array_indices.format_runs(job.spec.array or []),
        "tasks": {state: count for state, count in task_counts(controller, job).items() if count},
        "failed_tasks": array_indices.format_runs(array_indices.runs_of(failed)),
        "warnings": array_warnings(controller.view, job),
    }
    if entry:
        running = (readings_of(controller.view, task.attempt) for task in entry.live.values())
        view["live"] = live_view(use for readings in running for use in readings.values())
    if job.outcome == "succeeded":
        view["exit_code"] = 0
    elif job.outcome == "failed":
        first = controller.task(job, failed[0])
        view["exit_code"] = first.attempt.exit_code if first.attempts else None
        view["reason"] = (
            f"{job.failed:,} of {counted(job.size, 'task')} failed; {job.id}.{first.index}: {first.reason}"
        )
    elif job.outcome == "cancelled":
        view["reason"] = job.cancel_reason or f"{job.cancelled:,} of its tasks were cancelled"
    elif entry and (entry.has_tasks_to_give or entry.held):
        view |= _waiting(controller, job, None, asked)
    elif entry and view["state"] == "queued":
        view["reason"] = attempt_status(controller.view, next(iter(entry.live.values())))
    return view


def _task(controller: Controller, job: Job, task: Task, asked: Asked | None) -> View:
    view: View = {
        "state": task.state,
        "reason": task.reason,
        "attempt": len(task.attempts),
        "ended_at": task.ended_at,
        "attempts": [_summary(controller, attempt) for attempt in task.attempts],
        "step": _latest((a.progress or Progress()).reached for a in task.attempts),
        "checkpoint_step": _latest(map(latest_saved, task.attempts)),
        "failed_rank": None,
        "last_lines": "",
        "usage": None,
        "warnings": [],
    }
    if task.under_way:
        view["reason"] = attempt_status(controller.view, task)
        view["live"] = live_view(readings_of(controller.view, task.attempt).values())
    elif task.state == "queued":
        return view | _waiting(controller, job, task.index, asked)
    view |= attempt_view(controller, task.attempt) if task.attempts else {}
    if task.state == "failed":
        view["last_error"] = last_error(view["last_lines"])
    return view


def _waiting(controller: Controller, job: Job, index: int | None, asked: Asked | None) -> View:
    blockers = controller.pool.who_blocks(job.id, index, asked)
    return {
        "reason": controller.pool.why_waiting(job.id, index),
        "blocked_by": blockers and blockers._asdict(),
    }


def _latest(steps: Iterable[int | None]) -> int | None:
    return next((step for step in reversed(list(steps)) if step is not None), None)


def _summary(controller: Controller, attempt: Attempt) -> View:
    nodes, progress = controller.view.nodes, attempt.progress or Progress()
    return {
        "attempt": attempt.number,
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "exit_code": attempt.exit_code,
        "reason": attempt.reason,
        "nodes": list(dict.fromkeys(nodes[rank.place.node].name for rank in attempt.ranks)),
        "ranks": len(attempt.ranks),
        "commit": commit_of(attempt),
        "resumed_step": progress.resumed,
        "step": progress.reached,
        "checkpoint_step": progress.committed,
        "checkpoints": [{"at": at, "step": step} for at, step in attempt.commits],
        "checkpoints_saved": progress.saves or (None if attempt.commits else 0),
        "failed_rank": attempt.failed_rank,
    }


def attempt_view(controller: Controller, attempt: Attempt) -> View:
    nodes = controller.view.nodes
    culprit = None if attempt.failed_rank is None else attempt.ranks[attempt.failed_rank].exit
    readings = readings_of(controller.view, attempt).values()
    return {
        "started_at": attempt.started_at,
        "exit_code": attempt.exit_code,
        "ranks": [_rank(at, rank, nodes[rank.place.node]) for at, rank in enumerate(attempt.ranks)],
        "failed_rank": attempt.failed_rank,
        "last_lines": readable(culprit.last_lines) if culprit else "",
        "usage": _usage(attempt, [use.peak_ram_bytes for use in readings]),
        "warnings": list(attempt.warnings.values()),
    }


def _usage(attempt: Attempt, live_peaks: list[int]) -> View:
    exits = [rank.exit for rank in attempt.ranks if rank.exit]
    seconds = [exit.cpu_seconds for exit in exits if exit.cpu_seconds is not None]
    samples = attempt.utilization_samples
    leases = [lease.memory_bytes for rank in attempt.ranks for lease in rank.place.leases]
    return {
        "gpu_memory_bytes": max(leases, default=None),
        "peak_gpu_memory_bytes": max(filter(None, (r.peak_gpu_bytes for r in attempt.ranks)), default=None),
        "mean_utilization": round(attempt.utilization_sum / samples, 1) if samples else None,
        "peak_ram_bytes": max([*live_peaks, *(exit.peak_ram_bytes or 0 for exit in exits), 0]) or None,
        "cpu_seconds": round(sum(seconds), 3) if seconds else None,
    }


def _rank(number: int, rank: Rank, node: NodeLedger) -> View:
    return {
        "rank": number,
        "node": node.name,
        "pid": rank.pid,
        "gpus": [slice_view(lease, node) for lease in rank.place.leases],
        "cpus": cpus(rank.place.millicpus),
        "memory_bytes": rank.place.memory_bytes,
        "exit_code": rank.exit.code if rank.exit and not rank.vacant else None,
        "log_files": [readable(log.path) for log in rank.logs if log],
    }


def slice_view(lease: DeviceAssignment, node: NodeLedger) -> View:
    card = card_of(lease, node.record.cards)
    return {
        "uuid": lease.uuid,
        "card_uuid": lease.card_uuid,
        "kind": lease.kind,
        "memory_bytes": lease.memory_bytes,
        "profile": lease.profile,
        "index": card and card.index,
        "model": card and card.model,
        "simulated": lease.simulated,
    }
