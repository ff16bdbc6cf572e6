"""This module joins this process's standard input, terminal and signals to channels."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import signal
import termios
import time
import tty
from collections.abc import Callable, Iterable, Iterator, Sequence

from hirsel.client.channels import CHUNK, Channel
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
END_OF_INPUT = b"\x04"
END_REPEATS_AFTER = 0.5
"""Ctrl-D is repeated after this many seconds, as it ends only one read and a change of mode loses it."""


def terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0) if os.isatty(0) else (0, 0)
    return rows or 24, columns or 80


def feed(channels: Sequence[Channel], terminal: bool) -> None:
    """Pass standard input on for as long as any channel takes it. A terminal's input ends with Ctrl-D."""
    with contextlib.suppress(HirselError):  # whoever reads the channel meets the same failure
        while channels and (data := _read_input()):
            channels = [channel for channel in channels if channel.write(data)]
        if terminal:
            while channels := [channel for channel in channels if channel.write(END_OF_INPUT)]:
                time.sleep(END_REPEATS_AFTER)
        for channel in channels:
            channel.write(b"", last=True)


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, CHUNK)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return b""
            time.sleep(0.2)  # in the background, what is typed is for the shell


@contextlib.contextmanager
def raw_terminal(channel: Channel) -> Iterator[None]:
    """Have every key of this process's terminal, and each change of its size, reach the channel's."""
    if not os.isatty(0):
        yield
        return
    cooked = termios.tcgetattr(0)
    on_signals([signal.SIGWINCH], lambda _: channel.resize(terminal_size()))
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, cooked)


def on_signals(numbers: Iterable[int], act: Callable[[int], None]) -> None:
    """Call `act` for each of these signals in turn, in a thread. One that is ignored stays so."""
    pending: queue.SimpleQueue[int] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            with contextlib.suppress(HirselError):
                act(pending.get())

    in_background(serve)
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: pending.put(number))
