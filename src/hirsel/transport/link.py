"""An agent's link to the controller is one Dask comm that carries bytes both ways, in order.

Dask's batched streams drop messages silently while disconnected, and change lists to tuples over
TCP. A link does neither: it delivers or it breaks.
"""

from __future__ import annotations

import asyncio
from collections import deque

from distributed import Worker
from distributed.comm import Comm

import hirsel
from hirsel.model.versions import PROTOCOL
from hirsel.transport.dask_servers import connect_to_scheduler

OPERATION = "hirsel-link"


class Link:
    """One end of a link. Sending never blocks, and messages are written in order."""

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        self._unsent: deque[bytes] = deque()
        self._writer: asyncio.Task[None] | None = None

    def send(self, data: bytes) -> None:
        self._unsent.append(data)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        try:
            while self._unsent:
                await self.comm.write(self._unsent.popleft())
        except OSError:
            self.close()
        finally:
            self._writer = None

    async def receive(self) -> bytes:
        """Return the next message. Raise `OSError` once the link has broken."""
        data = await self.comm.read()
        if not isinstance(data, bytes):
            raise ConnectionError("the peer does not speak Hirsel's protocol")
        return data

    async def flush(self) -> None:
        if self._writer is not None:
            await asyncio.wait([self._writer], timeout=2)

    def close(self) -> None:
        self._unsent.clear()
        self.comm.abort()


async def open_link(worker: Worker) -> Link:
    comm = await connect_to_scheduler(worker)
    versions = {"protocol": PROTOCOL, "version": hirsel.__version__}
    await comm.write({"op": OPERATION, "reply": False, "worker": worker.contact_address} | versions)
    return Link(comm)
