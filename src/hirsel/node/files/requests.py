"""This module carries out the orders that touch jobs' files, with the rights of each job's user."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import msgspec

from hirsel.home import logs
from hirsel.home.layout import Home
from hirsel.home.prepare import node_id
from hirsel.home.users import UserHome, owner_of_files, users_folder
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.messages import FileOrder
from hirsel.node.launch import protocol

Answer = m.LogsRead | m.Shards | None

_ANSWER_TIMEOUT, _IDLE_TIMEOUT = 60.0, 30.0
_decode = msgspec.msgpack.Decoder(list[Answer]).decode


def do(home: Home, order: FileOrder) -> Answer:
    if isinstance(order, m.ReadLogs):
        return m.LogsRead(order.call, logs.read_logs(home.logs, order))
    if isinstance(order, m.ReleaseLogs):
        logs.release_logs(home.logs, order)
        return m.LogsRead(order.call, [])
    if isinstance(order, m.AskShards):
        from hirsel.node.files import checkpoints  # it loads NumPy, which most agents never need

        return checkpoints.serve(home.checkpoints, order)
    logs.forget_logs(home.logs, order.jobs)
    return None


class Files:
    """This class does the agent's own user's file orders in a thread, and any other's in a helper process."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._helpers: dict[str, _UserHelper] = {}

    async def run(self, order: FileOrder) -> Answer:
        if isinstance(order, m.Forget):
            with contextlib.suppress(OSError):
                for user in os.listdir(users_folder(node_id(self._home))) if os.geteuid() == 0 else ():
                    await self._as_user(user, order)
        elif order.user is not None:
            return await self._as_user(order.user, order)
        return await asyncio.to_thread(do, self._home, order)

    async def _as_user(self, user: str, order: FileOrder) -> Answer:
        try:
            return await self._helpers.setdefault(user, _UserHelper(self._home, user)).ask(order)
        except HirselError as error:
            if isinstance(order, m.ReadLogs):
                return m.LogsRead(order.call, [m.LogChunk(x.offset, problem=str(error)) for x in order.reads])
            if isinstance(order, m.ReleaseLogs):
                return m.LogsRead(order.call, [])
            return m.Shards(order.call, problem=str(error)) if isinstance(order, m.AskShards) else None


class _UserHelper:
    """This is the agent's end of one user's helper process, which it starts on demand and ends when idle."""

    def __init__(self, home: Home, user: str) -> None:
        self._home, self._user = home, user
        self._lock = asyncio.Lock()
        self._child: tuple[subprocess.Popen[bytes], asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def ask(self, order: FileOrder) -> Answer:
        async with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                async with asyncio.timeout(_ANSWER_TIMEOUT):
                    if self._child is None or self._child[0].poll() is not None:
                        await self._start()
                    assert self._child is not None
                    _, reader, writer = self._child
                    writer.write(protocol.frame([order]))
                    answers = _decode(await protocol.read_frame(reader.readexactly))
            except (OSError, EOFError, msgspec.DecodeError):
                self._end()
                raise HirselError(f"the files of {self._user} gave no answer") from None
            self._timer = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT, self._end)
            return answers[0]

    async def _start(self) -> None:
        self._end()
        await asyncio.to_thread(owner_of_files, UserHome(self._home, self._user))
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hirsel.node.files.user_helper", self._home.path, self._user],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._child = (process, *await asyncio.open_unix_connection(sock=ours))

    def _end(self) -> None:
        if self._child is not None:
            (process, _, writer), self._child = self._child, None
            writer.close()
            process.kill()
            asyncio.get_running_loop().call_later(1, process.poll)
