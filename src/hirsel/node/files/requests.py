"""This module has each order that touches a job's files carried out with the rights of the job's user."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from hirsel.home.layout import Home
from hirsel.home.users import UserHome, account_of, owner_of_files, users_folder
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.snapshots import TreeAnswer
from hirsel.node.files.orders import Answer, CutLogs, FileOrder, LogsCut, carry_out
from hirsel.node.files.preparation import PrepareCommand, Prepared, UnpackPart
from hirsel.node.launch import protocol

_ANSWER_TIMEOUT, _IDLE_TIMEOUT = 60.0, 30.0
_decode = msgspec.msgpack.Decoder(list[Answer]).decode


class Files:
    """This class does the agent's own user's file orders in a thread, and any other's in a helper process."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._helpers: dict[str, _UserHelper] = {}

    async def run(self, order: m.FileOrder) -> m.News | None:
        if isinstance(order, m.Forget):
            for user in await self.users():
                await self._as(user, order)
            return m.Folders(order.call) if order.call else None
        if isinstance(order, m.ListFolders):
            return await self.list_folders(order)
        if isinstance(order, m.DeleteCheckpoints):
            users = {folder.user for folder in order.folders}
            own = {user: [folder for folder in order.folders if folder.user == user] for user in users}
            return await self._gather(order.call, {user: replace(order, folders=own[user]) for user in users})
        answer = await self._as(order.user, order)
        return None if isinstance(answer, LogsCut | Prepared) else answer

    async def prepare(self, user: str | None, order: PrepareCommand | UnpackPart) -> Prepared:
        answer = await self._as(user, order)
        return (
            answer
            if isinstance(answer, Prepared)
            else Prepared(problem=f"the files of {user} gave no answer")
        )

    async def cut_logs(self, user: str | None, size: int | None) -> int:
        answer = await self._as(user, CutLogs(size))
        return answer.largest if isinstance(answer, LogsCut) else 0

    async def users(self) -> list[str | None]:
        """List whoever may have files here: the agent's own user as `None`, and those of a shared pool."""

        def others() -> list[str]:
            with contextlib.suppress(OSError):
                return [name for name in os.listdir(users_folder(self._home)) if not name.startswith(".")]
            return []

        return [None, *(await asyncio.to_thread(others) if os.geteuid() == 0 else ())]

    async def list_folders(self, order: m.ListFolders) -> m.Folders:
        return await self._gather(order.call, dict.fromkeys(await self.users(), order))

    async def _gather(self, call: int, orders: Mapping[str | None, FileOrder]) -> m.Folders:
        """Merge several users' answers. Each folder is marked here, since a helper runs as its user."""
        merged = m.Folders(call, [], [])
        for user, order in orders.items():
            if isinstance(answer := await self._as(user, order), m.Folders):
                merged.folders += (replace(folder, user=user) for folder in answer.folders)
                merged.problems += answer.problems
            else:
                merged.problems.append(f"the files of {user} cannot be reached")
        return merged

    async def _as(self, user: str | None, order: FileOrder) -> Answer:
        return await (
            asyncio.to_thread(carry_out, self._home, order) if user is None else self._as_user(user, order)
        )

    async def _as_user(self, user: str, order: FileOrder) -> Answer:
        try:
            if isinstance(order, m.AskShards) and order.act == "write" and not order.offset:
                # The user may never have run a job here.
                await asyncio.to_thread(lambda: UserHome(self._home, user).make(account_of(user)))
            return await self._helpers.setdefault(user, _UserHelper(self._home, user)).ask(order)
        except HirselError as error:
            if isinstance(order, m.ReadLogs):
                return m.LogsRead(order.call, [m.LogChunk(x.offset, problem=str(error)) for x in order.reads])
            if isinstance(order, m.ReleaseLogs):
                return m.LogsRead(order.call, [])
            if isinstance(order, m.AskTree):
                return m.TreeTold(order.call, TreeAnswer(problem=str(error)))
            if isinstance(order, PrepareCommand | UnpackPart):
                return Prepared(problem=str(error))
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
        account = await asyncio.to_thread(owner_of_files, home := UserHome(self._home, self._user))
        if not os.path.isdir(home.folder):  # a job's tree is made before its user has had a keeper here
            await asyncio.to_thread(home.make, account)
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
