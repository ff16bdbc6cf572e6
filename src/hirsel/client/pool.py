"""This module holds the Python API's entry points, `connect` and `Pool`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from hirsel.client.http import REQUEST_TIMEOUT
from hirsel.client.jobs import Job, JobInfo, await_ends, list_jobs
from hirsel.client.leasing import Leasing, path_word
from hirsel.client.line import Line
from hirsel.client.submission import Word, plain_options, submission
from hirsel.model.errors import BadRequest

if TYPE_CHECKING:
    from hirsel.dask import PoolExecutor


def connect(pool: str | os.PathLike[str] | None = None, *, start: bool = True) -> Pool:
    """Find the pool, and start a private one if none runs and `start` is true.

    `pool` is a home folder or a socket. Without it, `HIRSEL_POOL` and `HIRSEL_HOME` are looked at.
    """
    handle = Pool(pool)
    handle._line.reach(start)
    return handle


class Pool(Leasing):
    """This is a handle on a pool. It may be shared between threads, and closing it ends no job."""

    def __init__(self, pool: str | os.PathLike[str] | None = None) -> None:
        self._line = Line(pool)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._line.close()

    def submit(
        self,
        command: Iterable[Word],
        *,
        cwd: Word | None = None,
        env: Mapping[Any, Any] | None = None,
        extra_env: Mapping[Any, Any] | Iterable[str] | None = None,
        **options: Any,
    ) -> Job:
        """Queue a job. `options` are those of `hirsel submit`.

        `env` replaces this process's environment, and `extra_env` adds to either, as `--env` does.
        """
        id, warnings = self._line.submit(submission(command, cwd, None, options, env, extra_env))
        if warnings:
            from warnings import warn

            warn("; ".join(warnings), stacklevel=2)
        return self.job(id)

    def executor(self, *, max_workers: int | None = None, **options: Any) -> PoolExecutor:
        """Return a `concurrent.futures.Executor`, each of whose workers is a job with these `options`."""
        from hirsel.dask import PoolExecutor

        return PoolExecutor(self, max_workers=max_workers, **options)

    def job(self, id: str | int) -> Job:
        """Return a handle on a job or a task, by its id."""
        return Job(self._line, str(id))

    def jobs(
        self,
        *,
        all: bool = False,
        state: str | None = None,
        user: str | None = None,
        name: str | None = None,
        node: str | None = None,
    ) -> list[JobInfo]:
        """Return the jobs that have not ended, or all, or those in one state, as `hirsel jobs` does."""
        filters = {"all": all, "state": state, "user": user, "name": name, "node": node}
        return list(map(JobInfo, list_jobs(self._line, filters)))

    def status(self) -> dict[str, Any]:
        """Return nodes, cards and offerings, as `hirsel status --json` prints them."""
        status: dict[str, Any] = self.request("GET", "/v1/status")
        return status

    def usage(self, since: object = None, until: object = None) -> dict[str, Any]:
        """Return GPU-hours by holder, as `hirsel usage --json` prints them.

        Each end is a duration back from now, a time as the command takes it, a `datetime` or a `date`.
        """
        from hirsel.model.periods import period_fields

        report = dict(self.request("GET", "/v1/usage", period_fields(since, until)))
        if until is not None and "until" not in report:
            raise BadRequest("the pool's controller is of an earlier release, which has no --until")
        return report

    def reserve(
        self, gpu: str | float, *, until: object, start: object = None, **options: Any
    ) -> dict[str, Any]:
        """Book cards, as `hirsel reserve` does. `start` is its `--from`, and `users` its `--user`."""
        from hirsel.model.times import for_the_pool

        span = dict(zip(("from", "until"), for_the_pool(start, until, ("--from", "--until")), strict=True))
        return self._post("/v1/reservations", {"gpu": gpu} | span | plain_options(options))

    def reservations(self) -> list[dict[str, Any]]:
        """Return the reservations that have not ended, the earliest first."""
        return list(self.request("GET", "/v1/reservations")["reservations"])

    def unreserve(self, id: str) -> dict[str, Any]:
        """End a reservation now."""
        return self._post(f"/v1/reservations/{path_word(id)}/remove", {})

    def wait(self, jobs: Iterable[Job | str | int], timeout: float | None = None) -> list[JobInfo]:
        """Wait for several jobs, and return how each ended."""
        if isinstance(jobs, str | bytes) or not isinstance(jobs, Iterable):  # "12" is not jobs 1 and 2
            raise BadRequest("wait takes a list of jobs or ids; for one job, use job.wait()")
        handles = [job if isinstance(job, Job) else self.job(job) for job in jobs]
        return await_ends(self._line, [job.id for job in handles], timeout)

    def request(
        self, method: str, path: str, body: Any = None, timeout: float | None = REQUEST_TIMEOUT
    ) -> Any:
        """Make one call to the HTTP API."""
        return self._line.request(method, path, body, timeout)


class InnerPool(Pool):
    """This is the `Pool` that Hirsel's own commands use. It also exposes its line and its location."""

    def __init__(self, pool: str | os.PathLike[str] | None = None) -> None:
        super().__init__(pool)
        self.line, self.location = self._line, self._line.location
