"""This module keeps one job in the pool for each worker that a cluster wants."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from typing import Any

from hirsel.client.http import Connection
from hirsel.client.jobs import path_of
from hirsel.client.line import Line
from hirsel.client.location import NotRunning
from hirsel.dask.internals import ClusterScheduler
from hirsel.dask.template import Template
from hirsel.model.errors import Conflict, HirselError, NotFound, Unavailable

logger = logging.getLogger("hirsel.dask")

MOST_FAILURES = 3
"""After this many jobs in a row have ended without joining, no more are submitted for a while."""
_RETRY_AFTER = 60.0
_TICK = 0.5
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 5.0
_TIME_TO_EXIT = 10.0
_CLOSE_TIMEOUT = 25.0
_WARN_OF_WAIT_AFTER = 10.0


class WorkerStartError(HirselError, BrokenExecutor):
    """A cluster has no worker, and those that it asked for could not start."""


@dataclass
class WorkerJob:
    """This is one job that runs a worker, and when the pool is next asked about it."""

    id: str
    submitted_at: float = field(default_factory=time.monotonic)
    look_at: float = 0.0
    gap: float = _SHORTEST_GAP
    running: bool = False
    attempts_over: int = 0
    joined: bool = False
    """Its worker has reached the scheduler at some time."""
    cancel_at: float | None = None

    def look_soon(self) -> None:
        self.look_at, self.gap = 0.0, _SHORTEST_GAP


class WorkerJobs:
    """This class submits, watches, replaces and cancels the workers' jobs, on the cluster's event loop.

    The jobs are tied to one connection, so the pool cancels them if this process dies. A worker keeps its
    name when its job is replaced.
    """

    def __init__(self, line: Line, template: Template, scheduler: ClusterScheduler) -> None:
        self.wanted: dict[str, WorkerJob | None] = {}
        self.latest_ids: dict[str, str] = {}
        """This holds, by a worker's name, the job in which it was last lost."""
        self.problem: HirselError | None = None
        """This says why the cluster has given up. It stays until `try_again`."""
        self._line, self._template, self._scheduler = line, template, scheduler
        self._names = (f"worker-{number}" for number in itertools.count())
        self._leaving: list[WorkerJob] = []
        self._failures, self._failed_at, self._last_failure = 0, 0.0, ""
        self._tether: Connection | None = None
        self._tethered: set[str] = set()
        self._told_of_wait = False
        self._changed, self._lock, self._tether_lock = asyncio.Event(), asyncio.Lock(), asyncio.Lock()
        scheduler.on_join, scheduler.on_leave = self._on_join, self._on_leave
        self._watching = asyncio.create_task(self._watch())

    def add(self, count: int) -> None:
        if self.problem is None:
            self.wanted |= dict.fromkeys(itertools.islice(self._names, count))
            self._changed.set()

    def remove(self, names: list[str]) -> None:
        for job in filter(None, (self.wanted.pop(name, None) for name in names)):
            self._dismiss(job)

    def try_again(self) -> None:
        self.problem, self._failures = None, 0

    async def submit_missing(self) -> None:
        """Submit a job for each worker that has none. Raise the pool's refusal."""
        async with self._lock:
            for name in [name for name, job in self.wanted.items() if job is None]:
                if self._failures >= MOST_FAILURES:
                    break
                if name in self.wanted:
                    await self._submit(name)

    async def dismiss_all(self) -> None:
        """Want no worker, and cancel now each that has yet to join, which would fail with no scheduler."""
        self.remove(list(self.wanted))
        with contextlib.suppress(HirselError):  # `close` tries again
            for job in [job for job in self._leaving if not job.joined]:
                await self._cancel(job)

    async def close(self) -> None:
        """End every job, and wait until the pool has its slices back."""
        self.remove(list(self.wanted))
        async with self._lock:
            self._watching.cancel()
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        with contextlib.suppress(HirselError):  # the tether's end cancels whatever is left
            while self._leaving and time.monotonic() < deadline:
                await self._end_leaving()
                await asyncio.sleep(0.03)
        if self._tether:
            self._tether.close()

    def _on_join(self, name: str) -> None:
        if job := self.wanted.get(name):
            job.joined, self._failures = True, 0

    def _on_leave(self, name: str) -> None:
        if job := self.wanted.get(name):
            self.latest_ids[name] = job.id
            job.look_soon()
            self._changed.set()

    def _dismiss(self, job: WorkerJob) -> None:
        """Let a worker that was told to close exit by itself, so that its job counts as succeeded."""
        job.cancel_at = time.monotonic() + _TIME_TO_EXIT * job.joined
        self._leaving.append(job)
        self._changed.set()

    async def _watch(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._step()
            except Unavailable as error:
                if self._is_down(error):
                    self._leaving.clear()
                    self._give_up(WorkerStartError(f"the workers' pool is down: {error}"))
            except HirselError as error:
                self._failures, self._failed_at, self._last_failure = (
                    MOST_FAILURES,
                    time.monotonic(),
                    str(error),
                )
            except Exception as error:
                logger.exception("the workers' jobs can no longer be managed")
                self._give_up(WorkerStartError(f"the workers' jobs can no longer be managed: {error!r}"))
            self._judge_failures()
            if self.problem:
                self._scheduler.fail_waiting(self.problem)
            due = [job.look_at - time.monotonic() for job in self.wanted.values() if job]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(_SHORTEST_GAP, min([_TICK, *due]))):
                    await self._changed.wait()

    def _is_down(self, error: Unavailable) -> bool:
        """Say whether the pool was brought down, as the controller's home or the controller has told."""
        in_its_home = isinstance(error, NotRunning) and self._line.location.fate() == "down"
        return in_its_home or self._line.told_of_down

    async def _step(self) -> None:
        await self._hold_tether()
        await self._end_leaving()
        for name, job in list(self.wanted.items()):
            if job and job.look_at <= time.monotonic():
                job.look_at, job.gap = time.monotonic() + job.gap, min(job.gap * 1.5, _LONGEST_GAP)
                view = await self._show(job)
                if self.wanted.get(name) is job:
                    await self._reconcile(name, job, view)
        await self.submit_missing()

    async def _submit(self, name: str) -> None:
        id, warnings = await asyncio.to_thread(self._line.submit, self._template.for_worker(name))
        for warning in warnings:
            logger.warning("%s", warning)
        if name in self.wanted:
            job = self.wanted[name] = WorkerJob(id)
        else:
            self._dismiss(job := WorkerJob(id))
        self._template.keep_snapshot(await self._show(job))
        await self._hold_tether()

    async def _show(self, job: WorkerJob) -> dict[str, Any]:
        try:
            return dict(
                await asyncio.to_thread(self._line.persist, "GET", path_of(job.id), None, time.monotonic())
            )
        except NotFound:
            return {"state": "cancelled", "reason": "it was deleted", "attempts": [], "last_lines": ""}

    async def _reconcile(self, name: str, job: WorkerJob, view: dict[str, Any]) -> None:
        job.running = view["state"] == "running"
        if view["state"] not in ("queued", "running"):
            self.wanted[name] = None
            if not job.joined:
                self._failures, self._failed_at = self._failures + 1, time.monotonic()
                said = f"job {job.id} {view['state']}: {view['reason'] or 'it ended without joining'}"
                self._last_failure = f"{said}\n{view['last_lines']}".strip()
            await self._scheduler.evict(name)
        elif (over := sum(each["ended_at"] is not None for each in view["attempts"])) > job.attempts_over:
            # The job has no retries, so the pool requeued it for a cause of its own, such as preemption.
            job.attempts_over = over
            if not job.running:
                await self._scheduler.evict(name)
            self._scheduler.excuse(name)
        elif not (job.running or self._scheduler.workers or self._told_of_wait):
            self._told_of_wait = time.monotonic() > job.submitted_at + _WARN_OF_WAIT_AFTER
            if self._told_of_wait:
                logger.warning("No worker has started yet. Job %s waits: %s", job.id, view["reason"])

    def _judge_failures(self) -> None:
        """Give up once workers keep failing to start, unless some other worker runs."""
        if self._failures < MOST_FAILURES or self.problem:
            return
        if not any(job and (job.running or job.joined) for job in self.wanted.values()):
            self._give_up(WorkerStartError(f"no worker could start; {self._last_failure}"))
        elif time.monotonic() > self._failed_at + _RETRY_AFTER:
            logger.warning("Some workers could not start; %s", self._last_failure)
            self._failures -= 1

    def _give_up(self, problem: HirselError) -> None:
        self.problem = problem
        if self.wanted:
            self.remove(list(self.wanted))

    async def _end_leaving(self) -> None:
        for job in list(self._leaving):
            if (await self._show(job))["state"] not in ("queued", "running"):
                self._leaving = [other for other in self._leaving if other is not job]
            elif job.cancel_at is not None and job.cancel_at <= time.monotonic():
                await self._cancel(job)

    async def _cancel(self, job: WorkerJob) -> None:
        with contextlib.suppress(Conflict):  # it has just ended
            await asyncio.to_thread(self._line.request, "POST", path_of(job.id) + "/cancel", {"grace": 0})
        job.cancel_at = None

    async def _hold_tether(self) -> None:
        async with self._tether_lock:
            ids = {job.id for job in (*self.wanted.values(), *self._leaving) if job}
            if ids and (self._tether is None or self._tether.broken or not ids <= self._tethered):
                with contextlib.suppress(Unavailable):  # asking about the jobs shows what became of the pool
                    await asyncio.to_thread(self._tie, ids)

    def _tie(self, ids: set[str]) -> None:
        if self._tether is None or self._tether.broken:
            if self._tether:
                self._tether.close()
            self._tether, self._tethered = None, set()
            self._tether = Connection(self._line.location)
        for id in ids - self._tethered:
            with contextlib.suppress(NotFound):
                self._tether.request("POST", path_of(id) + "/tether", {})
        self._tethered = ids
