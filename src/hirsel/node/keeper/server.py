"""This module starts the keeper, and runs its loop, which waits for the agent, children and deadlines."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import select
import signal
import socket
import sys

import msgspec

from hirsel.home.files import remove_file, try_lock
from hirsel.home.layout import KEEPER_SOCKET, Home
from hirsel.home.prepare import node_id
from hirsel.home.subreaper import become_subreaper, signal_pipe
from hirsel.home.users import UserHome, account_of, become
from hirsel.node.inheritance import raise_soft_limits
from hirsel.node.keeper.cgroup_tree import enter_tree
from hirsel.node.keeper.journal import Journal, NewerJournal
from hirsel.node.keeper.keeper import Keeper
from hirsel.node.keeper.process_driver import ProcessDriver
from hirsel.node.launch import protocol
from hirsel.node.launch.protocol import clock

LINGER = 20.0
"""A keeper with no ranks waits this many seconds for an agent. Its journal keeps the exits for the next."""
_LONGEST_SLEEP = 5.0
"""The loop wakes at least this often, since `poll` does not count the time that the machine sleeps."""

_decode = msgspec.msgpack.Decoder(list[protocol.ToKeeper]).decode


def serve(home: Home) -> None:
    os.umask(0o077)
    lock = try_lock(home.keeper_lock)
    if lock is None:
        return
    become_subreaper()
    raise_soft_limits()
    # Every keeper of this node marks alike, so each can find what the one before it left.
    user = home.user if isinstance(home, UserHome) else ""
    digest = hashlib.blake2s(os.fsencode(os.path.realpath(home.host) + node_id(home) + user)).digest()
    listener = _listen(home.socket(KEEPER_SOCKET))
    account = account_of(user) if user else None
    tree = enter_tree(node_id(home), account.uid if account else os.geteuid())
    if account:
        _detach_from_log()
        become(account)
        os.environ.pop("TMPDIR", None)
    mark_base = (int.from_bytes(digest[:4], "big") >> 2 | 1) << 32
    journal = Journal(home.keeper_journal)
    try:
        journal.take_over(mark_base)
    except NewerJournal as error:
        print(f"hirsel: {error}", file=sys.stderr)
        if not user:
            remove_file(home.socket(KEEPER_SOCKET))
        sys.exit(protocol.NEWER_JOURNAL_STATUS)
    keeper = Keeper(home, journal, ProcessDriver(tree), mark_base)
    Server(None if user else home, listener, keeper).run()
    journal.rewrite()


def _listen(path: str) -> socket.socket:
    remove_file(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener


def _detach_from_log() -> None:
    """Stop children from inheriting the pool's log, which is root's, from a user's keeper."""
    sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)


class Server:
    """The server owns the keeper's socket and signals, and does all of its waiting."""

    def __init__(self, home: Home | None, listener: socket.socket, keeper: Keeper) -> None:
        """`home` is `None` for a user's keeper, which can no longer reach its socket's folder."""
        self._keeper, self._home, self._listener = keeper, home, listener
        self._agent: socket.socket | None = None
        self._inbox, self._unsent = bytearray(), bytearray()
        self._wanted_at = clock()
        self._terminated = False
        self._wakeup = signal_pipe(signal.SIGCHLD)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if "SLURM_JOB_ID" in os.environ:
            signal.signal(signal.SIGCONT, self._on_sigcont)
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    @property
    def _path(self) -> str | None:
        """Return the socket's path, which changes when a cleaner of /tmp has taken its folder."""
        return self._home.socket(KEEPER_SOCKET) if self._home else None

    def _on_sigcont(self, *_: object) -> None:
        self._keeper.supervisor.continued_at = clock()

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def run(self) -> None:
        keeper = self._keeper
        while True:
            ready = self._wait()
            if self._terminated:
                self._terminated = False
                keeper.shut_down()
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if self._listener.fileno() in ready:
                self._accept()
            elif self._agent and self._agent.fileno() in ready:
                self._receive(self._agent)
            for descriptor in ready:
                keeper.poller.tell(descriptor)
            keeper.step()
            self._send()
            if self._agent or keeper.supervisor.running or keeper.outputs.writing:
                self._wanted_at = clock()
            if unwanted := clock() > self._wanted_at + LINGER:
                keeper.daemons.stop_all(only_unneeded_heads=True)  # the others go with their heads
            if ((keeper.leaving or keeper.dismissed) and keeper.idle) or (
                unwanted and not keeper.daemons.running
            ):
                break
            if not self._agent and self._path and not os.path.exists(self._path):
                with contextlib.suppress(OSError):  # a cleaner of /tmp took it; the agent remakes its folder
                    self._come_back(self._path)
        if self._path:
            remove_file(self._path)

    def _come_back(self, path: str) -> None:
        """Listen anew. If the whole home was deleted and made again, take the lock there too."""
        assert self._home is not None
        if not os.path.exists(self._home.keeper_lock) and os.path.isdir(os.path.dirname(path)):
            if try_lock(self._home.keeper_lock) is None:
                return
            os.makedirs(self._home.progress, 0o700, exist_ok=True)
            self._keeper.rewrite_journal()
        self._listener = _listen(path)

    def _wait(self) -> set[int]:
        keeper, poll = self._keeper, select.poll()
        poll.register(self._wakeup, select.POLLIN)
        poll.register(self._listener, select.POLLIN)
        if self._agent:
            poll.register(self._agent, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        for rank in keeper.supervisor.running:
            if rank.stdin and rank.stdin.pending and rank.stdin.descriptor is not None:
                poll.register(rank.stdin.descriptor, select.POLLOUT)
        for descriptor, mask in keeper.poller.masks():
            poll.register(descriptor, mask)
        timeout = min(min(keeper.next_deadline(), keeper.report_by) - clock(), _LONGEST_SLEEP)
        return {descriptor for descriptor, _ in poll.poll(math.ceil(max(timeout, 0) * 1000))}

    def _accept(self) -> None:
        """Make the newest agent the only one. What an earlier one had yet to say is dropped unread."""
        self._hang_up()
        self._agent, _ = self._listener.accept()
        self._agent.setblocking(False)
        self._unsent += protocol.frame([self._keeper.greeting()])

    def _receive(self, agent: socket.socket) -> None:
        try:
            data = agent.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._inbox += data
        try:
            orders = [order for frame in protocol.take_frames(self._inbox) for order in _decode(frame)]
        except msgspec.DecodeError:  # an agent of another release is no reason to lose the ranks
            orders, data = [], b""
        for order in orders:
            self._keeper.obey(order)
        if not data:
            self._hang_up()

    def _send(self) -> None:
        keeper = self._keeper
        if keeper.outbox and (keeper.report_by <= clock() or not self._agent):
            if self._agent:
                self._unsent += protocol.frame(keeper.outbox)
            keeper.outbox, keeper.report_by = [], math.inf
        if self._agent and self._unsent:
            try:
                del self._unsent[: self._agent.send(self._unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self._hang_up()

    def _hang_up(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent = None
        self._inbox.clear()
        self._unsent.clear()
