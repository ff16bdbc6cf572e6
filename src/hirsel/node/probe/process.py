"""This module starts, feeds, times and kills one child of the probe, without ever waiting for it."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

import msgspec

from hirsel.model.gpus.vendors import Vendor
from hirsel.node.probe.protocol import Calling, Done, Result, Round, decode_reply, encode

_PYTHON_SECONDS = 30.0  # starting Python from a busy network disk is slow, and says nothing of the cards
_IMPORT_SECONDS = 5.0
_OPEN_FACTOR = 3  # without persistence mode, opening the driver wakes every card in turn


class Child:
    """This is a child process, and the round that it is working on."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            lifeline, _ = _pipe(reader=theirs, writer=ours)
            orders, self._orders = _pipe(reader=theirs, writer=ours)
            self._replies, replies = _pipe(reader=ours, writer=theirs)
            passed = (lifeline, orders, replies)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hirsel.node.probe.child", *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=passed,
                env=environment,
                start_new_session=True,
            )
            self._pipes = ours.pop_all()
        os.set_blocking(self._orders, False)
        os.set_blocking(self._replies, False)
        self._unsent = self._unread = b""
        self._deadline = self._heard_at = 0.0
        self._waiting = contextlib.ExitStack()
        self._killed = False
        self._results: list[Result] = []
        self.vendors: dict[str, Vendor] = {}
        self.asked_at = 0.0
        self.rounds_done = 0
        self.busy = False
        self.calling: Calling | None = None
        self.failure: str | None = None
        """This says how the round broke off, as what the culprit did. The child is of no further use."""

    def ask(self, order: Round) -> None:
        self._deadline = order.settings.deadline
        self._unsent = encode(order)
        self.asked_at = self._heard_at = time.monotonic()
        self.busy, self.calling = True, None
        self._send()

    def poll(self) -> bool:
        """Take in what has arrived, and say whether the round is over."""
        if self.busy:
            self._send()
            self._receive()
        if self.busy and self._seconds_left() <= 0:
            self._fail(f"gave no answer within {self._allowance():g} s")
        return not self.busy

    async def finish(self) -> None:
        """Wait until the round is over. If this is cancelled, a later call carries on."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        with self._waiting as waiting:
            if self.busy:
                loop.add_reader(self._replies, woken.set)
                waiting.callback(loop.remove_reader, self._replies)
                waiting.callback(woken.set)
            while not self.poll():
                woken.clear()
                timer = loop.call_later(0.01 if self._unsent else self._seconds_left(), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()

    def take_results(self) -> list[Result]:
        results, self._results = self._results, []
        return results

    def kill(self) -> None:
        if self._killed:
            return
        self._killed, self.busy = True, False
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(RuntimeError):  # the waiter's loop may be closed
            self._waiting.close()  # a descriptor must leave the loop before it is closed
        self._pipes.close()

    def reap(self, timeout: float = 0.0) -> bool:
        """Say whether it is gone. A process that is stuck inside a driver outlasts even SIGKILL."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(timeout, 0.0))
        return self._process.returncode is not None

    def _send(self) -> None:
        if self._unsent:
            # A child that has died shows as the end of its replies.
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                self._unsent = self._unsent[os.write(self._orders, self._unsent) :]

    def _receive(self) -> None:
        while self.busy:
            try:
                data = os.read(self._replies, 65536)
            except BlockingIOError:
                return
            self._heard_at = time.monotonic()
            *lines, self._unread = (self._unread + data).split(b"\n")
            try:
                for line in lines:
                    self._take(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                data = b""
            if not data:
                self._fail("crashed the probe" if self.calling else "ended at once")

    def _take(self, line: bytes) -> None:
        reply = decode_reply(line)
        if isinstance(reply, Calling):
            self.calling = reply
            if reply.vendor:
                self.vendors[reply.target.monitor] = reply.vendor
        elif isinstance(reply, Done):
            self.busy, self.calling = False, None
            self.rounds_done += 1
        else:
            self._results.append(reply)

    def _fail(self, failure: str) -> None:
        self.busy, self.failure = False, failure

    def _allowance(self) -> float:
        if self.calling is None:
            return max(self._deadline, _IMPORT_SECONDS if self.rounds_done else _PYTHON_SECONDS)
        if self.calling.step == "import":
            return max(self._deadline, _IMPORT_SECONDS)
        return self._deadline * (_OPEN_FACTOR if self.calling.step in ("open", "change") else 1)

    def _seconds_left(self) -> float:
        return self._heard_at + self._allowance() - time.monotonic()


def _pipe(*, reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    """Make a pipe whose ends are closed with the given stacks."""
    ends = []
    with contextlib.ExitStack() as originals:
        pipe = os.pipe()
        for end in pipe:
            originals.callback(os.close, end)
        for end, owner in zip(pipe, (reader, writer), strict=True):
            # In a daemon that has closed its standard streams, a new pipe could take their numbers.
            ends.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
            owner.callback(os.close, ends[-1])
    return ends[0], ends[1]
