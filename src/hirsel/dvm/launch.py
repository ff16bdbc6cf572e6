"""This module runs one program on a DVM, and gathers its output and status from the rank wrappers."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from hirsel.dvm import pmi, rank_wrapper
from hirsel.dvm.dvm import Dvm
from hirsel.dvm.prrte import DvmError
from hirsel.dvm.slots import Layout
from hirsel.dvm.wiring import DESERTED, rank_defaults

MOST_OUTPUT = 64 * 2**20
"""This limits each stream. Past it, the end is kept."""
_STATUS_TIMEOUT = 5.0
"""Once a run is ending, the ranks and the DVM have this many seconds to report their statuses."""


class Launch:
    """One call of `run_mpi`. It serves the ranks' wrappers and PMI, and decides the return code."""

    def __init__(
        self,
        layout: Layout,
        address: str,
        python: str,
        argv: Sequence[bytes],
        cwd: bytes,
        env: Sequence[bytes],
        timeout: float | None,
    ) -> None:
        self._layout, self._address, self._python, self._timeout = layout, address, python, timeout
        self._ranks = sum(count for _, count in layout)
        self._command = {"argv": list(map(os.fsdecode, argv)), "cwd": os.fsdecode(cwd)}
        entries = [*rank_defaults().items(), *(entry.split(b"=", 1) for entry in env)]
        self._env = {os.fsdecode(name): os.fsdecode(value) for name, value in entries}
        self._streams = {1: bytearray(), 2: bytearray()}
        self._wrappers: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}
        self._statuses: list[int] = []
        self._returncode: int | None = None
        self._began, self._over = asyncio.Event(), asyncio.Event()

    @property
    def began(self) -> bool:
        return self._began.is_set()

    async def run(self, dvm: Dvm) -> dict[str, Any]:
        """Run the program to its end. `returncode` is `None` if the time ran out."""
        self._token, self._secret = os.urandom(16).hex(), pmi.new_secret()
        with self._listen() as calls, self._listen() as pmi_calls:
            self._env["PMI_PORT"] = f"{self._address}:{pmi_calls.getsockname()[1]}"
            call = f"{rank_wrapper.CALL}={self._address} {calls.getsockname()[1]} {self._token}"
            server = await asyncio.start_server(self._serve_wrapper, sock=calls, backlog=4096)
            tasks: list[asyncio.Future[Any]] = [asyncio.create_task(self._serve_pmi(pmi_calls))]
            try:
                argv = [self._python, "-P", "-m", "hirsel.dvm.rank_wrapper"]
                with dvm.followed(await dvm.spawn(argv, self._layout, [call], True)) as ending:
                    self._began.set()
                    tasks.append(asyncio.create_task(self._over.wait()))
                    watched: list[asyncio.Future[Any]] = [tasks[-1], ending, dvm.lost]
                    await asyncio.wait(watched, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
                    await self._settle_returncode(dvm, ending)
                    returncode = self._returncode
            finally:
                server.close()
                await self._dismiss_wrappers()
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        stdout, stderr = (bytes(stream[-MOST_OUTPUT:]) for stream in self._streams.values())
        return {"returncode": returncode, "stdout": stdout, "stderr": stderr}

    async def _settle_returncode(self, dvm: Dvm, ending: asyncio.Future[int]) -> None:
        if self._returncode is not None:
            return
        if self._over.is_set():  # a rank has failed, perhaps of another's MPI_Abort, which the DVM knows of
            watched: list[asyncio.Future[Any]] = [ending, dvm.lost]
            await asyncio.wait(watched, timeout=_STATUS_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        if dvm.lost.done():
            raise DvmError("the DVM died while the program ran")
        if ending.done():
            self._end(ending.result() if 0 <= ending.result() < 256 else 1)
        elif self._over.is_set():
            self._end(next(filter(None, self._statuses)))

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        return socket.create_server((self._address, 0), family=family)

    def _end(self, status: int) -> None:
        self._returncode = status if self._returncode is None else self._returncode
        self._over.set()

    async def _serve_pmi(self, listener: socket.socket) -> None:
        world = pmi.World(self._secret, [count for _, count in self._layout])
        loop = asyncio.get_running_loop()
        # A rank that has crashed is given time to report its own status.
        _, code = await pmi.serve(
            listener, world, lambda: loop.call_later(_STATUS_TIMEOUT, self._on_desertion)
        )
        self._end(code)

    def _on_desertion(self) -> None:
        if not self._over.is_set():
            self._streams[2] += f"{DESERTED}\n".encode()
            self._end(1)

    async def _serve_wrapper(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task, token = asyncio.current_task(), self._token
        assert task is not None
        endings = (OSError, EOFError, ValueError, KeyError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*endings):
            given, rank = (await asyncio.wait_for(reader.readline(), 30)).split()
            if not hmac.compare_digest(given, token.encode()):
                return
            await asyncio.wait_for(self._began.wait(), 300)
            if token != self._token:  # it is late, from a DVM that was given up
                return
            self._wrappers[task] = writer
            env = self._env | {"PMI_ID": str(self._secret + int(rank))}
            writer.write(json.dumps(self._command | {"env": env}).encode() + b"\n")
            while True:
                kind, number = rank_wrapper.HEADER.unpack(await reader.readexactly(rank_wrapper.HEADER.size))
                if kind == rank_wrapper.STATUS:
                    break
                stream = self._streams[kind]
                stream += await reader.readexactly(number)
                if len(stream) > 2 * MOST_OUTPUT:
                    del stream[:-MOST_OUTPUT]
            self._statuses.append(number)
            if number:
                self._over.set()
            elif len(self._statuses) == self._ranks and not any(self._statuses):
                self._end(0)

    async def _dismiss_wrappers(self) -> None:
        """Stop the wrappers and wait for them, since their slots are free only once they have gone."""
        for writer in self._wrappers.values():
            with contextlib.suppress(OSError, RuntimeError):
                writer.write_eof()
        if self._wrappers:
            for late in (await asyncio.wait(self._wrappers, timeout=_STATUS_TIMEOUT))[1]:
                late.cancel()
