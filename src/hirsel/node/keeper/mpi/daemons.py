"""This module runs this node's daemon of each DVM, and hears from the placeholders that those start."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass

from hirsel.dvm import prrte
from hirsel.model import messages as m
from hirsel.model.mpi import PLACEHOLDER_FOLDER
from hirsel.node.keeper import processes
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.sessions import Duplicate, Open, Redirections, start_session
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock

_GRACE = 2.0
_SCRATCH = ("/tmp", "/dev/shm")


class Scratch:
    """This class makes folders on disk and in memory, named so that a later keeper can clear them away."""

    def __init__(self, mark_base: int) -> None:
        self._prefix = f"hirsel-mpi-{mark_base >> 32:x}-"
        for top in _SCRATCH:
            for stale in glob.glob(f"{top}/{self._prefix}*"):
                shutil.rmtree(stale, ignore_errors=True)

    def make(self, in_memory: bool = False) -> str:
        top = _SCRATCH[in_memory and os.access(_SCRATCH[1], os.W_OK)]
        os.mkdir(folder := f"{top}/{self._prefix}{os.urandom(6).hex()}", 0o700)
        return folder


@dataclass(slots=True)
class Daemon:
    pid: int
    head: bool
    scratch: str
    log: str
    arrivals: int
    hold: int
    """Placeholders wait to read from this, so all of them go when it is closed."""
    needed: bool = False
    kill_at: float = math.inf
    unread: bytes = b""


class Daemons:
    """This class starts and stops this node's PRRTE daemons, one for each DVM."""

    def __init__(self, supervisor: Supervisor, poller: Poller, scratch: Scratch, mark: int) -> None:
        self.running: dict[str, Daemon] = {}
        self.on_placeholder: Callable[[int, int, int, int], None]
        """This is called with a new placeholder's ticket, secret, rank and pid."""
        self.on_end: Callable[[m.DaemonEnded], None]
        self._supervisor, self._poller, self._scratch, self._mark = supervisor, poller, scratch, mark

    def obey(self, order: m.DaemonOrder) -> None:
        daemon = self.running.get(order.dvm)
        if isinstance(order, m.StartDaemon):
            try:
                self.running[order.dvm] = daemon or self._start(order)
            except Exception as error:  # whatever it is, the ranks that run here must not pay for it
                self.on_end(m.DaemonEnded(order.dvm, str(error)))
        elif isinstance(order, m.NeedDaemon):
            if daemon:
                daemon.needed = order.needed
        elif daemon:
            self._stop(daemon)
        else:
            self.on_end(m.DaemonEnded(order.dvm))

    def stop_all(self, only_unneeded_heads: bool = False) -> None:
        for daemon in self.running.values():
            if not only_unneeded_heads or (daemon.head and not daemon.needed):
                self._stop(daemon)

    def next_deadline(self) -> float:
        return min((daemon.kill_at for daemon in self.running.values()), default=math.inf)

    def step(self) -> None:
        for daemon in self.running.values():
            if daemon.kill_at <= clock():
                daemon.kill_at = clock() + _GRACE
                processes.send_signal([daemon.pid], signal.SIGKILL)

    def _stop(self, daemon: Daemon) -> None:
        if daemon.kill_at == math.inf:
            daemon.kill_at = clock() + _GRACE
            processes.send_signal([daemon.pid], signal.SIGTERM)

    def _start(self, order: m.StartDaemon) -> Daemon:
        found, head = prrte.require_prrte(), order.folder is not None
        with contextlib.ExitStack() as undo:
            scratch = self._scratch.make()
            undo.callback(shutil.rmtree, scratch, True)
            pipes = []
            for name in ("arrivals", "hold"):
                os.mkfifo(f"{scratch}/{name}", 0o600)
                pipes.append(os.open(f"{scratch}/{name}", os.O_RDWR | os.O_NONBLOCK))
                undo.callback(os.close, pipes[-1])
            os.chdir(order.folder or scratch)
            log = os.path.abspath(prrte.LOG_FILE)
            redirections: Redirections = [
                Open(0, os.fsencode(os.devnull), os.O_RDONLY),
                Open(1, os.fsencode(log), os.O_WRONLY | os.O_CREAT | os.O_APPEND),
                Duplicate(2, 1),
            ]
            command = [os.fsencode(word) for word in found.command(head, order.arguments)]
            env = found.environment(scratch) | {PLACEHOLDER_FOLDER: scratch}
            env[processes.MARK_VARIABLE.decode()] = str(self._mark)
            with processes.marked(self._mark):
                variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
                pid = start_session(command[0], command, variables, redirections)
            undo.pop_all()
        daemon = Daemon(pid, head, scratch, log, pipes[0], pipes[1])
        self._poller.set(daemon.arrivals, lambda: self._hear(daemon))
        self._supervisor.on_exit[pid] = lambda _: self._ended(order.dvm)
        return daemon

    def _hear(self, daemon: Daemon) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, daemon.unread = (daemon.unread + os.read(daemon.arrivals, 2**16)).split(b"\n")
            for words in map(bytes.split, lines):
                if len(words) == 4 and all(map(bytes.isdigit, words)):
                    self.on_placeholder(*map(int, words))

    def _ended(self, dvm: str) -> None:
        daemon = self.running.pop(dvm)
        last_words = prrte.last_words(daemon.log)
        self._poller.forget(daemon.arrivals)
        # First the folder, so that no placeholder that is still starting can open a pipe and wait for ever.
        shutil.rmtree(daemon.scratch, ignore_errors=True)
        os.close(daemon.arrivals)
        os.close(daemon.hold)
        self.on_end(m.DaemonEnded(dvm, last_words))
