"""This module holds `PoolCluster`, a Dask cluster whose workers are a pool's jobs."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Generator
from typing import Any, Self

from distributed import Adaptive

from hirsel.client.down_watch import DownWatch
from hirsel.client.line import Line
from hirsel.client.pool import Pool, connect
from hirsel.dask import at_exit
from hirsel.dask.contact import hosts_to_listen_on, security_of
from hirsel.dask.credentials import new_credentials
from hirsel.dask.internals import Cluster, ClusterScheduler, Status, only_warnings
from hirsel.dask.template import Template, check_options
from hirsel.dask.worker_jobs import WorkerJobs
from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.units import parse_integer

MOST_WORKERS = 10_000


class PoolAdaptive(Adaptive):
    """This is Dask's adaptive scaling, except that it does not revive a cluster that has given up."""

    cluster: PoolCluster

    async def scale_up(self, n: int) -> None:  # type: ignore[override]
        self.cluster._grow_to(min(n, MOST_WORKERS))


class PoolCluster(Cluster):
    """This is a Dask cluster with its scheduler in this process, and each worker in a job of a pool.

    `options` are those of `pool.submit`, and describe one worker. `pool` is a `Pool`, or what
    `hirsel.connect` takes. The cluster has `n_workers` workers until `scale` or `adapt` is called.
    """

    def __init__(
        self,
        pool: Pool | str | os.PathLike[str] | None = None,
        *,
        n_workers: int = 0,
        threads: int | None = None,
        python: str | os.PathLike[str] | None = None,
        host: str | None = None,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        self._initial = parse_integer(n_workers, "n_workers", 0, MOST_WORKERS)
        check_options(options, ("n_workers", "threads", "python", "host", "asynchronous"))
        self._template = Template(options, threads, python)
        self._line = _own_line(pool)
        status = self._line.request("GET", "/v1/status")
        offerings = {each["name"] for each in status["offerings"]}
        if str(self._template.gpu).strip().lower() == "auto" and "auto" not in offerings:
            raise BadRequest('gpu="auto" learns what one program needs, but a worker runs any; give a size')
        self._hosts = [host] if host else hosts_to_listen_on(status)
        self._credentials = new_credentials()
        self.security = security_of(*self._credentials)
        self._stack = contextlib.AsyncExitStack()
        self._starting: asyncio.Future[None] | None = None
        super().__init__(asynchronous=asynchronous, quiet=True)
        self._asynchronous = asynchronous
        if not asynchronous:
            self._loop_runner.start()
            try:
                self.sync(self._started)
            except BaseException:
                self.close()
                raise
            at_exit.closers[self] = self.close

    def __await__(self) -> Generator[Any, None, Self]:
        return self._started().__await__()

    async def _started(self) -> Self:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        await self._starting
        return self

    async def _start(self) -> None:
        self._stack.callback(self._line.close)
        self._stack.callback(DownWatch(self._line).close)
        self._stack.enter_context(only_warnings())
        hosts = [f"[{host}]" if ":" in host else host for host in self._hosts]
        self.scheduler = ClusterScheduler(host=hosts, security=self.security)
        self._jobs = WorkerJobs(self._line, self._template, self.scheduler)
        self._stack.push_async_callback(self._jobs.close)
        self._stack.push_async_callback(self.scheduler.close)
        self._stack.push_async_callback(self._jobs.dismiss_all)
        try:
            await self.scheduler
        except RuntimeError as error:
            raise BadRequest(f"cannot listen on {', '.join(hosts)}: {error.__cause__ or error}") from None
        self._template.set_contact(self.scheduler.addresses(), *self._credentials)
        self.scheduler_comm = self.scheduler.new_rpc()
        await super()._start()
        await self._scale(self._initial)

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            await self._stack.aclose()

    def close(self, timeout: float | None = None) -> Any:
        """Stop the scheduler, and wait until the pool has the workers' slices back."""
        at_exit.closers.pop(self, None)
        was_open, closing = self.status != Status.closed, super().close(timeout)
        if was_open and not self.asynchronous:
            self._loop_runner.stop()
        return closing

    def scale(self, n: int) -> Any:
        """Ask for this many workers, without waiting for them. Raises `BadRequest` if none could ever fit."""
        return self.sync(self._scale, parse_integer(n, "the number of workers", 0, MOST_WORKERS))

    async def _scale(self, n: int) -> None:
        if self.status != Status.running:
            raise Conflict("the cluster is closed")
        self._jobs.try_again()
        self._grow_to(n)
        if (surplus := len(self.plan) - n) > 0:
            absent = [name for name in self._jobs.wanted if name not in self.scheduler.aliases][-surplus:]
            idlest = self.scheduler.workers_to_close(n=surplus - len(absent), attribute="name")
            self.scale_down(absent)
            await self.scheduler.retire_workers(names=idlest, close_workers=True)
            self.scale_down(idlest)
        try:
            await self._jobs.submit_missing()
        except BadRequest:
            self.scale_down([name for name, job in self._jobs.wanted.items() if job is None])
            raise

    def _grow_to(self, n: int) -> None:
        self._jobs.add(max(0, n - len(self._jobs.wanted)))

    def scale_down(self, workers: list[str]) -> None:
        """End the jobs of the workers with these names."""
        self._jobs.remove(workers)

    def adapt(self, Adaptive: type[Adaptive] = PoolAdaptive, **kwargs: Any) -> Adaptive:
        """Follow the load from now on. The keywords are those of Dask's `Adaptive`, such as `maximum`."""
        self._jobs.try_again()
        return super().adapt(Adaptive, **kwargs)

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        waiting = asyncio.ensure_future(super()._wait_for_workers(n_workers, timeout))
        while not waiting.done():
            if self._jobs.problem:
                waiting.cancel()
                raise self._jobs.problem
            await asyncio.wait([waiting], timeout=0.1)
        waiting.result()

    @property
    def workers(self) -> dict[str, str | None]:
        """This maps the name of each worker that is wanted to the id of its job, once it has one."""
        return {name: job.id if job else None for name, job in list(self._jobs.wanted.items())}


def _own_line(pool: Pool | str | os.PathLike[str] | None) -> Line:
    """Return a line that closing the cluster may close, to the pool that the caller means."""
    if not isinstance(pool, Pool):
        return connect(pool)._line
    line = Line(None)
    line.location = pool._line.location
    return line
