"""Pruning deletes old jobs and the pool's logs of them. It never touches checkpoints or `--output` files."""

from __future__ import annotations

import asyncio
import contextlib

from hirsel.controller.controller import Controller
from hirsel.home.disks import shortage
from hirsel.home.logs import forget_logs
from hirsel.model.errors import StoreFailed, Unavailable
from hirsel.model.messages import Forget
from hirsel.model.records import Job
from hirsel.model.revisions import OUTPUT_REVISION

_BATCH = 100
_PRUNE_INTERVAL = 60.0
_NODE_TIMEOUT = 20.0


async def prune(controller: Controller, older_than: float | None, spare_recent: float) -> int:
    settings, store, now = controller.settings, controller.store, controller.clock.now()
    ended_before = controller.clock.ago(settings.keep_for) if older_than is None else now - older_than
    pruned = 0
    controller.flush()
    while jobs := store.prunable(ended_before, settings.keep_jobs, now - spare_recent, _BATCH):
        pruned += await _delete(controller, jobs)
        await asyncio.sleep(0)
        controller.flush()
    await _clear_away(controller)
    return pruned


async def prune_job(controller: Controller, job: Job) -> int:
    pruned = await _delete(controller, [job])
    await _clear_away(controller)
    return pruned


async def _delete(controller: Controller, jobs: list[Job]) -> int:
    """Delete the records of jobs that have ended. On a full disk their logs go first, which makes room."""
    if shortage(controller.home.path):
        nodes = {node for job in jobs for node in job.nodes if _can_reach(controller, node)}
        await asyncio.gather(*(_forget(controller, node, [job.id for job in jobs]) for node in nodes))
        controller.flush()
        jobs = [job for job in jobs if job.id not in controller.view.jobs]  # one may have been retried since
    controller.store.delete(jobs)
    return len(jobs)


async def _clear_away(controller: Controller) -> None:
    """Free the room of the jobs whose records have been deleted."""
    store, nodes = controller.store, [node for node in controller.view.nodes if _can_reach(controller, node)]
    forgotten = {node: jobs for node in nodes if (jobs := store.take_forgotten(node))}
    await asyncio.gather(*(_forget(controller, node, jobs) for node, jobs in forgotten.items()))
    for _ in store.database.shrink():
        await asyncio.sleep(0)


def _can_reach(controller: Controller, node: str) -> bool:
    known = node in controller.view.nodes
    return node in controller.sessions.by_node or (known and controller.shared_logs(node) is not None)


async def _forget(controller: Controller, node: str, jobs: list[int]) -> None:
    """Have a node's logs of these jobs deleted, and wait a while for that where the node can tell."""
    if node not in controller.sessions.by_node:
        if logs := controller.shared_logs(node):
            await asyncio.to_thread(forget_logs, logs, jobs)
    elif controller.view.nodes[node].record.info.revision < OUTPUT_REVISION:
        controller.order(node, Forget(jobs))
    else:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_NODE_TIMEOUT):
                await controller.sessions.ask(node, lambda call: Forget(jobs, call))


async def keep_tidy(controller: Controller) -> None:
    pause = 0.5
    while True:
        await asyncio.sleep(pause)
        pause = min(_PRUNE_INTERVAL, max(controller.settings.keep_for, 1.0))
        controller.store.database.keep_reserve()
        with contextlib.suppress(StoreFailed):
            await prune(controller, None, spare_recent=5.0)  # someone may still be reading how it ended
