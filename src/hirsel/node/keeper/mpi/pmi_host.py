"""This module holds a job's PMI port on its first node, and starts the server only if a rank calls."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable

from hirsel.node.keeper import processes
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.sessions import Duplicate, start_session
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock


class PmiHost:
    """This class owns one attempt's PMI socket and server process."""

    def __init__(self, supervisor: Supervisor, poller: Poller, mark: int, other_nodes: bool) -> None:
        self.used = False
        self.initializing_since: float | None = None
        """This is set from the first rank's call until all have passed the barrier of `MPI_Init`."""
        self._supervisor, self._poller, self._mark = supervisor, poller, mark
        self._listener = socket.create_server(("" if other_nodes else "127.0.0.1", 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        self._pid: int | None = None
        self._news: int | None = None

    def open(
        self,
        secret: int,
        ranks_by_node: list[int],
        on_abort: Callable[[int, int], None],
        on_desertion: Callable[[], None],
    ) -> None:
        """Begin to accept calls. `on_abort` is given the rank and its code."""
        self._secret, self._ranks_by_node, self._on_abort = secret, ranks_by_node, on_abort
        self._on_desertion = on_desertion
        self._poller.set(self._listener.fileno(), self._start)

    def close(self) -> None:
        self._poller.forget(self._listener.fileno())
        self._listener.close()
        if self._news is not None:
            self._poller.forget(self._news)
            os.close(self._news)
        if self._pid is not None:
            processes.send_signal([self._pid], signal.SIGKILL)

    def _start(self) -> None:
        self._poller.forget(self._listener.fileno())
        self.used, self.initializing_since = True, clock()
        words = [sys.executable, "-P", "-m", "hirsel.dvm.pmi", *map(str, self._ranks_by_node)]
        command = [os.fsencode(word) for word in words]
        env = os.environb | {b"PMI_ID": b"%d" % self._secret, processes.MARK_VARIABLE: b"%d" % self._mark}
        try:
            self._news, sink = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            self._poller.set(self._news, self._hear)
            redirections = [Duplicate(0, self._listener.fileno()), Duplicate(1, sink)]
            with open(sink, "wb"), processes.marked(self._mark):
                # In a session of its own, and deaf to the SIGTERM that Slurm sends to every process.
                self._pid = start_session(command[0], command, env, redirections, blocked=(signal.SIGTERM,))
            self._supervisor.on_exit[self._pid] = lambda _: self._gone()
        except OSError:
            self._gone()

    def _gone(self) -> None:
        """Shut the port, so that ranks that call now are refused, and fail."""
        self._pid = self.initializing_since = None
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _hear(self) -> None:
        assert self._news is not None
        with contextlib.suppress(BlockingIOError):
            if not (lines := os.read(self._news, 100).splitlines()):
                self._poller.forget(self._news)
            for words in map(bytes.split, lines):
                if len(words) == 2:
                    self._on_abort(*map(int, words))
                elif words == [b"met"]:
                    self.initializing_since = None
                else:
                    self._on_desertion()
