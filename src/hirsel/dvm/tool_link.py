"""This is the parent's side of `hirsel.dvm.tool`."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from hirsel.dvm.prrte import DvmError
from hirsel.dvm.slots import Layout


class ToolLink:
    """A child process that is connected to one DVM, and the calls to it. Every call has a deadline."""

    def __init__(
        self, library: str, uri: str, env: dict[str, str], timeout: float, user: str | None = None
    ) -> None:
        self.endings: dict[str, asyncio.Future[int]] = {}
        """This maps each job that is followed to a future for its exit status."""
        self._timeout = timeout
        self._calls = itertools.count(1)
        self._answers = {0: asyncio.get_running_loop().create_future()}
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Not asyncio's own subprocesses, which need a loop on the main thread.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hirsel.dvm.tool", library, uri, *([user] if user else [])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        self.lost = asyncio.create_task(self._read())
        """This task ends when the tool has exited, as it does on losing the DVM."""

    async def connected(self) -> None:
        await self._answer(0)

    async def spawn(
        self, argv: Sequence[str], env: Sequence[str], layout: Layout, follow: bool = False
    ) -> str:
        return str(await self._call({"argv": argv, "env": env, "apps": layout, "follow": follow}))

    async def jobs(self) -> list[str]:
        """List the jobs that run on the DVM, whoever started them."""
        return list(await self._call({}))

    async def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        await asyncio.wait([self.lost], timeout=2)
        self._process.kill()
        await asyncio.wait([self.lost])
        await asyncio.to_thread(self._process.wait)

    async def _call(self, request: dict[str, Any]) -> Any:
        assert self._writer is not None
        call = next(self._calls)
        self._answers[call] = asyncio.get_running_loop().create_future()
        if not self.lost.done():
            self._writer.write(json.dumps(request | {"call": call}).encode() + b"\n")
        return await self._answer(call)

    async def _answer(self, call: int) -> Any:
        answer = self._answers[call]
        try:
            # Calls are made one at a time, so each is given time for those ahead of it.
            timeout = self._timeout + 0.1 * len(self._answers)
            await asyncio.wait([answer, self.lost], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._answers[call]
        if not answer.done():
            raise DvmError("the DVM died" if self.lost.done() else f"the DVM hung for {self._timeout:g} s")
        if "error" in answer.result():
            raise DvmError(f"the DVM answered {answer.result()['error']}")
        return answer.result().get("result")

    async def _read(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=2**24)
        try:
            with contextlib.suppress(OSError, ValueError):
                while line := await reader.readline():
                    answer = json.loads(line)
                    if "ended" in answer:
                        if (ending := self.endings.get(answer["ended"])) and not ending.done():
                            ending.set_result(answer["status"])
                    elif waiting := self._answers.get(answer["call"]):
                        waiting.set_result(answer)
        finally:
            self._writer.close()
