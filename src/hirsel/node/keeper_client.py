"""This module holds the agent's connection to the keeper, which it starts if none runs."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import msgspec

from hirsel.home.files import lock_holder
from hirsel.home.layout import KEEPER_SOCKET, Home
from hirsel.home.processes import KEEPER, processes_of
from hirsel.home.users import UserHome
from hirsel.model.errors import HirselError
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.node.inheritance import is_more_restricted
from hirsel.node.launch import protocol

_CONNECT_TIMEOUT = 30.0
_decode = msgspec.msgpack.Decoder(list[protocol.FromKeeper]).decode


def start_keeper(home: Home) -> subprocess.Popen[bytes] | None:
    if lock_holder(home.keeper_lock) is not None:
        return None
    if not isinstance(home, UserHome) and not os.path.exists(home.keeper_lock):
        # One that outlived a deleted home comes back to the new one when it is woken.
        for survivor in processes_of(home.path, KEEPER):
            if survivor.user is None and not _serves_another_name(home, survivor.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(survivor.pid, signal.SIGCHLD)
                return None
    with open(home.daemon_log, "ab") as log:
        command = [sys.executable, "-P", "-m", "hirsel.node.keeper", home.path]
        command += [home.user] if isinstance(home, UserHome) else []
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def _serves_another_name(home: Home, pid: int) -> bool:
    """Say whether the keeper is that of a host which shares this home, or of this one before a rename."""
    locks = glob.glob(f"{glob.escape(os.path.dirname(home.host))}/*/{os.path.basename(home.keeper_lock)}")
    return pid in map(lock_holder, locks)


class KeeperLink:
    """A link is the agent's connection to one keeper, which it can also start and dismiss."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.revision = KEEPER_REVISION
        """This is the revision of the keeper that last greeted this link."""
        self._child: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def outdated(self) -> bool:
        """Say whether the keeper was found running, and one started now would serve its jobs better."""
        if self._child is not None or not (pid := lock_holder(self.home.keeper_lock)):
            return False
        return self.revision < KEEPER_REVISION or is_more_restricted(pid)

    def warm_up(self) -> None:
        """Start a keeper unless one runs or is starting."""
        if self._child is None or self._child.poll() is not None:
            self._child = start_keeper(self.home)

    def revive(self) -> None:
        """Replace a keeper that was killed, even with no controller in reach.

        Nothing would freeze its ranks, so they must be ended, which the next keeper does as it starts.
        """
        # The agent's own removes its socket when it exits by itself.
        if self._streams is None and os.path.exists(self.home.socket(KEEPER_SOCKET)):
            self.warm_up()

    async def open(self, start: bool = True) -> protocol.Greeting:
        deadline, pause = time.monotonic() + _CONNECT_TIMEOUT, 0.005
        while True:
            try:
                self._streams = await asyncio.open_unix_connection(self.home.socket(KEEPER_SOCKET))
                (greeting,) = await self._receive_greeting()
                break
            except (OSError, EOFError):
                self.close()
                if not start:
                    raise
                if time.monotonic() > deadline:
                    raise HirselError(f"the keeper does not start; see {self.home.daemon_log}") from None
                if self._child and self._child.poll() == protocol.NEWER_JOURNAL_STATUS:
                    self._child = None
                    raise HirselError(
                        f"the keeper's journal {self.home.keeper_journal} is from a newer release; "
                        "upgrade Hirsel"
                    ) from None
                self.warm_up()
                await asyncio.sleep(pause := min(pause * 1.3, 0.5))
        assert isinstance(greeting, protocol.Greeting)
        if greeting.version != protocol.VERSION:
            raise HirselError(
                f"a keeper that speaks version {greeting.version} still runs jobs here, and this release "
                f"speaks version {protocol.VERSION}; it exits when those jobs have ended"
            )
        self.revision = greeting.revision
        return greeting

    async def _receive_greeting(self) -> list[protocol.FromKeeper]:
        """Receive the greeting. A user who keeps their keeper stopped loses it, and with it their ranks."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT / 2 if isinstance(self.home, UserHome) else None):
                return await self.receive()
        except TimeoutError:
            if pid := lock_holder(self.home.keeper_lock):
                os.kill(pid, signal.SIGKILL)
            raise

    async def receive(self) -> list[protocol.FromKeeper]:
        assert self._streams is not None
        return _decode(await protocol.read_frame(self._streams[0].readexactly))

    def send(self, messages: Sequence[protocol.ToKeeper]) -> None:
        if messages and self._streams is not None:
            self._streams[1].write(protocol.frame(messages))

    def close(self) -> None:
        if self._streams is not None:
            self._streams[1].close()
            self._streams = None

    async def running_jobs(self) -> list[int]:
        """List the jobs that run, asking on a new connection, which displaces the agent's."""
        deadline = time.monotonic() + _CONNECT_TIMEOUT
        while pid := lock_holder(self.home.keeper_lock):
            with contextlib.suppress(OSError, EOFError), contextlib.closing(KeeperLink(self.home)) as aside:
                await aside.open(start=False)
                aside.send([protocol.Identify(0, [])])
                while True:
                    for message in await aside.receive():
                        if isinstance(message, protocol.Identified):
                            return message.jobs
            if time.monotonic() > deadline:
                raise HirselError(f"the keeper, process {pid}, does not answer; see {self.home.daemon_log}")
            await asyncio.sleep(0.05)
        return []

    async def dismiss(self) -> None:
        """Have an idle keeper exit, and wait until it has."""
        self.close()
        starting = self._child is not None and self._child.poll() is None
        if (starting or lock_holder(self.home.keeper_lock)) and not (await self.open()).tickets:
            self.send([protocol.Quit()])
            deadline = time.monotonic() + 5
            while lock_holder(self.home.keeper_lock) is not None and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            if self._child is not None and time.monotonic() < deadline:
                await asyncio.to_thread(self._child.wait)
        self.close()
