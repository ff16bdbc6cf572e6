"""This module attaches a terminal to a job, and decides what signals and a closed stream mean.

Ctrl-C and a closed standard output cancel a job that this command started. A hang-up only detaches.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import stat
import time
from typing import Any

from hirsel.cli.job_text import View
from hirsel.cli.log_output import Transcript
from hirsel.cli.printing import say
from hirsel.cli.stdin import StdinForwarder
from hirsel.client.http import Connection
from hirsel.client.jobs import Job, path_of
from hirsel.client.line import Line
from hirsel.client.location import Location, NotRunning
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError, Unavailable

_HUNG_UP = 128 + signal.SIGHUP
_PIPE_CLOSED = 128 + signal.SIGPIPE
_TETHER_DELAY = 2.0
"""After this, a connection of its own shows that the command is there even while it waits to print."""


def exit_status(job: View) -> int:
    if job["state"] == "succeeded" or job["exit_code"]:
        return int(job["exit_code"])
    # A job that the pool stopped never counts as succeeded, even if it exited with 0.
    stopped = job["state"] == "cancelled" or job["exit_code"] == 0
    return 128 + signal.SIGTERM if stopped else HirselError.exit_status


class Attachment:
    """An attachment follows a job's output to its end. If it `owns` the job, signals cancel that."""

    def __init__(self, line: Line, transcript: Transcript, owns: bool) -> None:
        self._line, self._transcript, self._owns = line, transcript, owns
        self._job: Job | None = None
        self._signals: list[int] = []
        self._pipe_closed = False
        for number in (signal.SIGINT, signal.SIGTERM) if owns else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def follow(self, job: Job, feeds: bool, tied: bool = False, **choices: Any) -> int:
        self._job = job
        if tied or self._owns:
            in_background(_hold_tether, self._line.location, job.id, 0 if tied else _TETHER_DELAY)
        if self._signals:  # it came while the job was being submitted
            in_background(self._cancel, None)
        if feeds:
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
            in_background(StdinForwarder(self._line.location, job.id).run)
        if self._owns and not stat.S_ISREG(os.fstat(1).st_mode):
            in_background(self._watch_stdout)
        reached = self._owns
        try:
            for answer in job.output(follow=True, attached=self._owns, **choices):
                reached = True
                self._transcript.add(answer)
        except NotRunning:
            if not reached:
                raise
            raise Unavailable(
                f"the pool was brought down; `hirsel attach {job.id}` follows the job once it is up"
            ) from None
        except OSError as error:
            if error.errno == errno.EIO or (isinstance(error, ConnectionError) and _is_hang_up()):
                return _HUNG_UP
            if not isinstance(error, ConnectionError):
                raise HirselError(
                    f"cannot write the output: {error.strerror}; job {job.id} runs on"
                ) from None
            if self._owns:
                self._cancel(None)
            return _PIPE_CLOSED
        ended = answer["job"]
        if self._pipe_closed and ended["state"] == "cancelled":
            return _PIPE_CLOSED
        self._transcript.finish(ended)
        return (
            128 + self._signals[0] if self._signals and ended["state"] == "cancelled" else exit_status(ended)
        )

    def _on_signal(self, number: int, _: object) -> None:
        self._signals.append(number)
        if len(self._signals) > 2:
            self._transcript.leave(128 + number)
        if self._job is not None:
            first = len(self._signals) == 1
            say(
                f"cancelling job {self._job.id}; Ctrl-C again kills it"
                if first
                else f"killing job {self._job.id}"
            )
            in_background(self._cancel, None if first else 0)

    def _cancel(self, grace: float | None) -> None:
        assert self._job is not None
        try:
            self._line.persist("POST", path_of(self._job.id) + "/cancel", {"grace": grace})
        except HirselError as error:
            say(f"cannot cancel job {self._job.id}: {error}")

    def _watch_stdout(self) -> None:
        """Wait for standard output to close. A job that prints no more would never find that nobody reads."""
        _is_closed(1, None)
        if os.isatty(1) or stat.S_ISCHR(os.fstat(1).st_mode) or _is_hang_up():
            self._transcript.leave(_HUNG_UP)
        self._pipe_closed = True
        self._cancel(None)


def _is_closed(descriptor: int, milliseconds: int | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, 0)
    return bool(poll.poll(milliseconds))


def _is_hang_up() -> bool:
    """Detect a hang-up of SSH with no terminal.

    It sends no SIGHUP, but closes both streams, where `| head` closes one.
    """
    one_pipe = os.path.samestat(os.fstat(1), os.fstat(2))
    return not one_pipe and _is_closed(2, 100)


def _hold_tether(location: Location, id: str, delay: float) -> None:
    time.sleep(delay)
    while True:
        with (
            contextlib.suppress(HirselError, OSError),
            contextlib.closing(Connection(location)) as tether,
        ):
            tether.request("POST", path_of(id) + "/tether", {})
            tether.socket.settimeout(None)
            tether.socket.recv(1)
        time.sleep(0.2)
