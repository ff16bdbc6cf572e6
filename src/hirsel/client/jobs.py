"""This module holds the Python API's handles on jobs."""

from __future__ import annotations

import binascii
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hirsel.client.line import LONG_POLL, Line
from hirsel.client.submission import plain_options
from hirsel.model.errors import BadRequest, Unavailable
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.text import quoted

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from hirsel.client.forwarding import Forward

_JOBS_A_PAGE = 200
"""The controller needs some 10 KiB for each job of a page, and does nothing else while it makes one."""


def path_of(id: str) -> str:
    return f"/v1/jobs/{parse_ref(id)}"


class JobInfo(dict[str, Any]):
    """This is a job at one moment. Every field of `hirsel show --json` is both a key and an attribute."""

    id: str
    state: str
    exit_code: int | None
    reason: str | None

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"a job has no field {name!r}") from None


def list_jobs(line: Line, filters: dict[str, Any], array: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the pool's jobs that pass the filters, or the tasks of one array."""
    if array is None:
        return line.pages("/v1/jobs", filters | {"limit": _JOBS_A_PAGE})
    return line.pages(path_of(array) + "/tasks", filters)


def await_ends(line: Line, ids: list[str], timeout: float | None) -> list[JobInfo]:
    for _ in line.progress(ids, timeout):
        pass
    return [JobInfo(line.persist("GET", path_of(id))) for id in ids]


class Job:
    """This is a handle on one job, or on one task of an array. `Pool.submit` and `Pool.job` make it."""

    id: str

    def __init__(self, line: Line, id: str) -> None:
        self._line, self.id = line, str(parse_ref(id))

    def __repr__(self) -> str:
        return f"<hirsel.Job {self.id}>"

    def show(self) -> JobInfo:
        return JobInfo(self._line.request("GET", path_of(self.id)))

    def tasks(self, state: str | None = None) -> list[JobInfo]:
        """Return an array's tasks."""
        return list(map(JobInfo, list_jobs(self._line, {"state": state}, self.id)))

    def results(self, sort: str | None = None, *, descending: bool = False) -> list[dict[str, Any]]:
        """Return each task's parameters and last values, as `hirsel results --json` prints them."""
        from hirsel.client.results import fetch_results

        return fetch_results(self._line, self.id, sort, descending)

    def wait(self, timeout: float | None = None) -> JobInfo:
        """Wait for its end, across restarts of the controller. Raises `TimeoutError`."""
        return await_ends(self._line, [self.id], timeout)[0]

    def cancel(self, grace: str | float | None = None) -> JobInfo:
        """Begin to stop it. It has ended once `wait` returns."""
        return self._do("cancel", grace=grace)

    def signal(self, signal: str | int) -> JobInfo:
        """Send a signal to each running rank's first process. `.signalled` counts them."""
        return self._do("signal", signal=signal)

    def exec(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        rank: int = 0,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        text: bool = True,
        timeout: float | None = None,
    ) -> CompletedProcess[Any]:
        """Run a command inside a running rank, and return its status and output. Raises `TimeoutError`."""
        from hirsel.client.execution import run_in_job

        return run_in_job(self._line, self.id, command, rank, input, env or {}, text, timeout)

    def retry(self, *, failed: bool = False, cancelled: bool = False) -> JobInfo:
        """Run it again, or only its failed or cancelled tasks. `.retried` counts them."""
        return self._do("retry", failed=failed, cancelled=cancelled)

    def update(self, **options: Any) -> JobInfo:
        return self._do("update", **options)

    def hold(self) -> JobInfo:
        return self._do("hold")

    def resume(self) -> JobInfo:
        return self._do("resume")

    def logs(
        self,
        stream: str = "stdout",
        *,
        rank: int | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> str:
        """Return what it has written so far to `stdout` or `stderr`, rank after rank."""
        if stream not in ("stdout", "stderr"):
            raise BadRequest(f"a job's streams are 'stdout' and 'stderr', not {quoted(stream)}")
        parts: dict[tuple[str, int, int], bytearray] = {}
        from hirsel.client.timestamps import Timestamps

        answers = self.output(rank=rank, tail=tail, timestamps=timestamps)
        for answer in map(Timestamps().stamp, answers) if timestamps else answers:
            if answer["problems"]:
                raise Unavailable("; ".join(answer["problems"]))
            for chunk in answer["chunks"]:
                if chunk["stream"] == stream:
                    key = answer["id"], answer["attempt"]["attempt"], chunk["rank"]
                    parts.setdefault(key, bytearray()).extend(chunk["data"])
        return b"".join(parts.values()).decode(errors="replace")

    def output(self, *, follow: bool = False, **choices: Any) -> Iterator[dict[str, Any]]:
        """Yield its output in batches of chunks, each with the job's state; see `/output` in the HTTP API."""
        path, body = path_of(self.id) + "/output", choices | {"follow": follow, "wait": LONG_POLL}
        call = self._line.persist if follow else self._line.request
        while True:
            answer = call("POST", path, body)
            for chunk in answer["chunks"]:
                chunk["data"] = binascii.a2b_base64(chunk["data"])
            yield answer
            if answer["done"]:
                return
            body["cursor"] = answer["cursor"]

    def fetch(
        self, folder: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> dict[str, Any]:
        """Copy what it wrote in its snapshot, as `hirsel fetch` does, and return what `--json` prints."""
        from hirsel.client.fetch import fetch

        return fetch(self._line, self.id, None if folder is None else os.fspath(folder), overwrite)

    def forward(self, local_port: int | None = None, *, timeout: float | None = None) -> Forward:
        """Bring its `port` to this machine, as `hirsel forward` does, until the result is closed."""
        from hirsel.client.forwarding import Forward

        return Forward(self._line, self.id, local_port, timeout)

    def restore_code(self, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Write its snapshot into a new folder, as `hirsel fetch --code` does."""
        from hirsel.client.fetch import restore_code

        return restore_code(self._line, self.id, os.fspath(folder))

    def _do(self, verb: str, **fields: Any) -> JobInfo:
        return JobInfo(self._line.request("POST", f"{path_of(self.id)}/{verb}", plain_options(fields)))
