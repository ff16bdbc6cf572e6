"""Pruning deletes old jobs with their logs and snapshots, but never checkpoints or `--output` files."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict

from hirsel.controller import trees
from hirsel.controller.controller import Controller
from hirsel.home.disks import shortage
from hirsel.home.logs import forget_logs
from hirsel.model.errors import StoreFailed, Unavailable
from hirsel.model.messages import Forget
from hirsel.model.records import Job
from hirsel.model.revisions import OUTPUT_REVISION

_BATCH = 100
_PRUNE_INTERVAL = 60.0
_SWEEP_INTERVAL = 600.0
_NODE_TIMEOUT = 20.0


class Pruning:
    """This is one round of pruning. It spares a job that wrote files in its snapshot which nobody fetched."""

    def __init__(self, controller: Controller, unfetched_too: bool = False, asked: bool = False) -> None:
        """Unless somebody `asked`, the files of a job that was spared before are not looked at again."""
        self._controller, self._unfetched_too, self._asked = controller, unfetched_too, asked
        self._spared: set[int] = set()
        self._released: defaultdict[str, set[str]] = defaultdict(set)
        self.count, self.problems = 0, list[str]()

    async def old_jobs(self, older_than: float | None, spare_recent: float) -> None:
        controller = self._controller
        settings, store, now = controller.settings, controller.store, controller.clock.now()
        ended_before = controller.clock.ago(settings.keep_for) if older_than is None else now - older_than
        controller.flush()
        while jobs := store.prunable(
            ended_before, settings.keep_jobs, now - spare_recent, _BATCH, self._spared
        ):
            await self._prune(jobs)
            await asyncio.sleep(0)
            controller.flush()
        await self._finish()

    async def one_job(self, job: Job) -> None:
        await self._prune([job])
        await self._finish()

    async def _prune(self, jobs: list[Job]) -> None:
        controller = self._controller
        snapshots = [(job, each) for job in jobs if (each := controller.store.command(job.id).snapshot)]
        for job, snapshot in snapshots:
            if await self._clear_trees(job):
                self._released[job.user].add(snapshot.id)
            else:
                self._spared.add(job.id)
        controller.flush()
        self.count += await _delete(
            controller,
            [job for job in jobs if job.id not in self._spared and job.id not in controller.view.jobs],
        )

    async def _clear_trees(self, job: Job) -> bool:
        """Have the job's trees deleted, and say whether the job may go too."""
        controller, kept = self._controller, self._controller.snapshots.kept
        if job.id in controller.view.jobs or (
            not self._asked and kept.get(job.id, (None,))[0] == job.ended_at
        ):
            return False
        kept.pop(job.id, None)
        left, all_answered = await trees.delete_trees(controller, job, self._unfetched_too)
        why = "; ".join(left)
        if left and self._unfetched_too:
            self.problems.append(f"job {job.id} was pruned; {why}")
        elif left:
            why += (
                f"; `hirsel fetch {job.id}` copies them, and `hirsel prune {job.id} --unfetched` deletes them"
            )
            self.problems.append(f"job {job.id} was kept, because {why}")
            if all_answered:
                kept[job.id] = job.ended_at, why
        return self._unfetched_too or not left

    async def _finish(self) -> None:
        snapshots, now = self._controller.snapshots, self._controller.clock.now()
        users = set(self._released)
        if self._asked or abs(now - snapshots.swept_at) > _SWEEP_INTERVAL:
            users, snapshots.swept_at = users | set(snapshots.users()), now
        for user in users:
            await snapshots.sweep(user, self._released[user], now)
        await _free_disk_space(self._controller)


async def _delete(controller: Controller, jobs: list[Job]) -> int:
    """Delete the records of jobs that have ended. On a full disk their logs go first, which makes room."""
    if shortage(controller.home.path):
        nodes = {node for job in jobs for node in job.nodes if _can_reach(controller, node)}
        await asyncio.gather(*(_forget(controller, node, [job.id for job in jobs]) for node in nodes))
        controller.flush()
        jobs = [job for job in jobs if job.id not in controller.view.jobs]  # one may have been retried since
    controller.store.delete(jobs)
    return len(jobs)


async def _free_disk_space(controller: Controller) -> None:
    """Have the logs of the jobs whose records are gone deleted, and shrink the store."""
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


async def prune_regularly(controller: Controller) -> None:
    pause = 0.5
    while True:
        await asyncio.sleep(pause)
        pause = min(_PRUNE_INTERVAL, max(controller.settings.keep_for, 1.0))
        controller.store.database.keep_reserve()
        with contextlib.suppress(StoreFailed):
            await Pruning(controller).old_jobs(None, 5.0)  # someone may still be reading how it ended
