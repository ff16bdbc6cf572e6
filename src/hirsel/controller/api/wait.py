"""These handlers answer when jobs or the pool have ended, or else when the caller's time is up."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, task_counts, view_of
from hirsel.model.errors import BadRequest, StoreFailed
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.records import Job
from hirsel.scheduling.dispatch.pool_deadline import has_job_to_come
from hirsel.transport.http_server import Call

_MOST_LISTED = 20


async def idle(controller: Controller, call: Call) -> View:
    """Wait until nothing runs and nothing can start, now or at a job's own time, and say what remains."""
    time_left = call.countdown()
    while not _is_idle(controller) and (left := time_left()) > 0:
        await controller.wait_for_change(None, min(left, 1.0))
    jobs = [entry.job for entry in controller.pool.state.jobs.values()] if _is_idle(controller) else []
    return {
        "idle": _is_idle(controller),
        "unfinished": len(jobs),
        "unfinished_tasks": sum(job.unfinished for job in jobs),
        "unfinished_jobs": [view_of(controller, job) for job in jobs[:_MOST_LISTED]],
    }


async def until_down(controller: Controller, call: Call) -> View:
    """Wait until `hirsel down` ends the pool. A client that cannot read the home learns that only here."""
    time_left = call.countdown()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(controller.down_for_good.wait(), time_left())
    return {"down": controller.down_for_good.is_set()}


def _is_idle(controller: Controller) -> bool:
    state = controller.pool.state
    expected = any(node.keeper is None and not node.record.dead for node in state.members())
    return not state.tickets and not (state.jobs and expected) and not has_job_to_come(state)


async def wait(controller: Controller, call: Call) -> View:
    if call.flag("all"):
        return await _wait_for_all(controller, call)
    if not isinstance(names := call.fields.get("jobs"), list):
        raise BadRequest("name the jobs to wait for, or all of them")
    time_left = call.countdown()
    refs = list(dict.fromkeys(map(parse_ref, names)))
    for ref in [ref for ref in refs if not _ended(controller, ref)]:
        while not _ended(controller, ref) and (left := time_left()) > 0:
            await controller.wait_for_change(ref.job, left)
    counts: Counter[str] = Counter()
    unsuccessful, unfinished = [], []
    for ref in refs:
        job, task = controller.resolve(ref)
        counts.update([task.state] if task else task_counts(controller, job))
        state = task.state if task else job.outcome
        if state in ("failed", "cancelled"):
            unsuccessful.append(ref)
        elif state != "succeeded":
            unfinished.append(ref)
    return _progress(controller, counts, unsuccessful, unfinished)


def _ended(controller: Controller, ref: Ref) -> bool:
    job, task = controller.resolve(ref)
    return job.outcome is not None if task is None else task.state not in ("queued", "running")


async def _wait_for_all(controller: Controller, call: Call) -> View:
    """Wait for the caller's jobs. Those ended since the last such wait count, so no failure is missed."""
    time_left = call.countdown()
    user = call.caller.name if controller.shared else None
    mark = "waited_at" if call.caller.owner else f"waited_at {user}"

    def open_jobs() -> Iterator[Job]:
        return (entry.job for entry in controller.pool.state.jobs.values() if user in (None, entry.job.user))

    match call.fields.get("since"):
        case [int() | float() as since, int() | float() as began]:
            if not (abs(since) < 1e15 and abs(began) < 1e15):
                raise BadRequest("since is not one that the pool gave")
        case _:
            since, began = controller.store.number(mark), controller.clock.now()
    while any(open_jobs()) and (left := time_left()) > 0:
        await controller.wait_for_change(None, left)
    counts: Counter[str] = Counter()
    unsuccessful = []
    for job, succeeded, failed, cancelled in controller.store.ended_since(since, began, user):
        counts.update({"succeeded": succeeded, "failed": failed, "cancelled": cancelled})
        if failed or cancelled:
            unsuccessful.append(Ref(job))
    for each in open_jobs():
        counts.update(task_counts(controller, each))
    unfinished = [Ref(each.id) for each in open_jobs()]
    if not unfinished:
        with contextlib.suppress(StoreFailed):
            controller.store.set_number(mark, controller.clock.now())
    return _progress(controller, counts, unsuccessful, unfinished) | {"since": [since, began]}


def _progress(
    controller: Controller, counts: Counter[str], unsuccessful: list[Ref], unfinished: list[Ref]
) -> View:
    idle = unfinished and not counts["running"]
    return {
        "done": not unfinished,
        "tasks": dict(+counts),
        "reason": view_of(controller, *controller.resolve(unfinished[0]))["reason"] if idle else None,
        "unsuccessful": len(unsuccessful),
        "unsuccessful_jobs": [
            view_of(controller, *controller.resolve(ref))
            for ref in ([] if unfinished else sorted(unsuccessful, key=lambda r: r.job)[:_MOST_LISTED])
        ],
    }
