"""This module submits the self-test's jobs, talks to them, and makes sure that none is left behind.

A job reports by printing a JSON object with a `step` on one line, and takes commands on standard input.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hirsel.client.http import Connection
from hirsel.client.jobs import path_of
from hirsel.client.submission import submission
from hirsel.model.errors import Denied, HirselError
from hirsel.model.limits import MAX_PRIORITY
from hirsel.model.units import format_duration
from hirsel.selftest.interrupts import Interrupts
from hirsel.selftest.placement import CPUS_PER_RANK
from hirsel.selftest.pools import Target
from hirsel.selftest.results import CheckFailed, CheckSkipped, View
from hirsel.selftest.waiting import polls

STEP_TIMEOUT = 45.0
"""This many seconds are allowed for a job to start, to answer a command, or to end."""
_QUEUE_TIMEOUT = 3.0
_CANCEL_TIMEOUT = 15.0
_LAST_LINES = 12
_OPTIONS = {
    "cpus": CPUS_PER_RANK,
    "grace": "2s",
    "retries": 0,
    "no_requeue": True,
    # Every other job outranks such a job, and may take its place.
    "priority": -MAX_PRIORITY,
    "preemptible": True,
}
_OWN_CAPS = ("CUPY_GPU_MEMORY_LIMIT", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""The user's own values of these variables would hide the caps that Hirsel sets."""


class CheckJob:
    """This is one job of the self-test. The pool cancels it by itself if this process is killed."""

    def __init__(self, target: Target, id: str) -> None:
        self.id, self._target, self._job = id, target, target.pool.job(id)
        self._submitted_at = self._asked_at = time.monotonic()
        self._tether: Connection | None = None
        self._sent = 0

    def tie(self) -> None:
        self._tether = Connection(self._target.pool.location)
        self._tether.request("POST", path_of(self.id) + "/tether", {})

    def show(self) -> View:
        """Return the job's state. A job that has had to give way to another skips its check."""
        view = self._job.show()
        if "preempted" in (view["reason"] or ""):
            raise CheckSkipped(f"job {self.id} gave way to another job")
        return view

    def started(self) -> View:
        """Wait until the job has started. One that the pool keeps in the queue skips its check."""
        for _ in polls(STEP_TIMEOUT, self._submitted_at):
            view = self.show()
            if has_ended(view) and not view["started_at"]:
                raise CheckFailed(f"the job did not start: {view['reason']}")
            if has_ended(view) or (view["ranks"] and all(rank["pid"] for rank in view["ranks"])):
                return view
            if not view["attempt"] and time.monotonic() - self._submitted_at > _QUEUE_TIMEOUT:
                raise CheckSkipped(f"the job would have had to wait: {view['reason']}")
        raise CheckFailed(f"the job did not start within {format_duration(STEP_TIMEOUT)}: {view['reason']}")

    def lease(self) -> View:
        """Return the slice that rank 0 holds."""
        lease: View = self.started()["ranks"][0]["gpus"][0]
        return lease

    def send(self, command: str) -> None:
        """Write a line to the job's standard input."""
        assert self._tether is not None
        self.started()
        data = f"{command}\n".encode()
        body = {"offset": self._sent, "data": base64.b64encode(data).decode()}
        self._tether.request("POST", path_of(self.id) + "/stdin", body, STEP_TIMEOUT)
        self._sent, self._asked_at = self._sent + len(data), time.monotonic()

    def reports(self, step: str, count: int, timeout: float | None = None) -> list[View]:
        """Wait until the job has reported a step so many times. The time runs from the last command."""
        timeout = timeout or STEP_TIMEOUT
        self.started()
        for _ in polls(timeout, self._asked_at):
            view = self.show()
            printed = _parse_reports(self._job.logs())
            if len(found := [each for each in printed if each["step"] == step]) >= count:
                return found
            if errors := [each["text"] for each in printed if each["step"] == "error"]:
                raise CheckFailed(errors[0])
            if has_ended(view):
                raise CheckFailed(f"the job ended before its step '{step}': {view['reason'] or 'it exited'}")
        raise CheckFailed(f"the job did not finish its step '{step}' within {format_duration(timeout)}")

    def report(self, step: str, timeout: float | None = None) -> View:
        return self.reports(step, 1, timeout)[0]

    def ended(self) -> View:
        for _ in polls(STEP_TIMEOUT):
            if has_ended(view := self.show()):
                return view
        raise CheckFailed(f"the job did not end within {format_duration(STEP_TIMEOUT)}")

    def succeeded(self) -> None:
        if (view := self.ended())["state"] != "succeeded":
            raise CheckFailed(f"the job {view['state']}: {view['reason']}")

    def cancel(self) -> None:
        self._job.cancel()

    def last_lines(self) -> tuple[str, ...]:
        try:
            output = "".join(self._job.logs(stream, tail=_LAST_LINES) for stream in ("stdout", "stderr"))
        except HirselError as error:
            return (f"the output cannot be read: {error}",)
        return tuple(line[:500] for line in output.splitlines()[-_LAST_LINES:])

    def close(self) -> None:
        """Cancel the job unless it has ended, and wait until its slices are free."""
        with contextlib.suppress(HirselError):  # the end of the tether then cancels it
            if not has_ended(self._job.show()):
                self._job.cancel(grace=0)
            for _ in polls(_CANCEL_TIMEOUT):
                if has_ended(self._job.show()):
                    break
        if self._tether:
            self._tether.close()


def has_ended(job: View) -> bool:
    return job["state"] not in ("queued", "running")


def _parse_reports(output: str) -> list[View]:
    """Pick the reports out of a job's output, which may hold other text and an unfinished last line."""
    reports = []
    for line in output.splitlines():
        if (start := line.find('{"step":')) >= 0:
            with contextlib.suppress(ValueError):
                reports.append(json.loads(line[start:]))
    return reports


@contextlib.contextmanager
def submitted(
    target: Target, folder: Path, interrupts: Interrupts, command: Sequence[str], options: dict[str, Any]
) -> Iterator[CheckJob]:
    """Submit a job to this machine's node, and end it when the block ends."""
    env = {name: value for name, value in os.environ.items() if name not in _OWN_CAPS}
    if paths := env.get("PYTHONPATH"):  # the job runs in another folder
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    # These options replace the user's [job] defaults, which could ask for a card or move the output.
    own = _OPTIONS | {"on": target.node} | options
    body = submission(command, folder, env, {}) | {"options": own, "stdin": True, "tied": True}
    job = None
    try:
        with interrupts.deferred():
            try:
                job = CheckJob(target, target.pool.line.submit(body)[0])
            except Denied as error:
                raise CheckSkipped(f"the pool refused the job: {error}") from None
            job.tie()
        yield job
    finally:
        with interrupts.deferred():
            if job:
                job.close()
