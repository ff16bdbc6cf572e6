"""This is a server for PMI-1, which MPICH and the libraries built on it speak in place of PMIx.

Ranks find it through `PMI_PORT`. A rank's `PMI_ID` is the job's secret plus its number. Run as
`python -m hirsel.dvm.pmi`, it has the listening socket as its standard input, and prints a line when
all ranks have first met, one for the first rank that leaves without finalizing, and one with the code for the
first that calls `MPI_Abort`.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Sequence

from hirsel.model.mpi import status_of_abort

_MOST_KEYS = 1_000_000
_LONGEST_VALUE = 1024


def new_secret() -> int:
    return int.from_bytes(os.urandom(4), "big") >> 2


class World:
    """The PMI state of one job, which answers its ranks and does no I/O."""

    def __init__(self, secret: int, ranks_by_node: Sequence[int]) -> None:
        self.abort: tuple[int, int] | None = None
        """This holds the first rank to call `MPI_Abort`, and its code."""
        self.met = asyncio.Event()
        """This is set once all ranks have passed a barrier, the first of which is in `MPI_Init`."""
        self._secret, self._size = secret, sum(ranks_by_node)
        self._at_barrier: set[int] = set()
        self._finalized: set[int] = set()
        self._deserted = False
        blocks, node = [], 0
        for ranks, alike in itertools.groupby(ranks_by_node):
            blocks.append(f"({node},{(nodes := len(list(alike)))},{ranks})")
            node += nodes
        mapping = f"(vector,{','.join(blocks)})"
        self._values = {"PMI_process_mapping": mapping} if len(mapping) < _LONGEST_VALUE else {}

    def admit(self, fields: dict[str, str]) -> tuple[int, str] | None:
        """Return the caller's rank and the reply to it, if it knows the secret."""
        given = fields.get("pmiid", "")
        if not (
            given.isdecimal() and len(given) < 12 and 0 <= (rank := int(given) - self._secret) < self._size
        ):
            return None
        return rank, f"cmd=initack\ncmd=set size={self._size}\ncmd=set rank={rank}\ncmd=set debug=0"

    def answer(self, rank: int, fields: dict[str, str]) -> list[tuple[int, str]] | None:
        """Return the lines to send, each with its rank, or `None` to hang up."""
        match fields.get("cmd"):
            case "barrier_in":
                self._at_barrier.add(rank)
                if len(self._at_barrier) < self._size:
                    return []
                self._at_barrier.clear()
                self.met.set()
                return [(each, "cmd=barrier_out") for each in range(self._size)]
            case "finalize":
                self._finalized.add(rank)
                return [(rank, "cmd=finalize_ack")]
            case "put" if len(self._values) < _MOST_KEYS:
                self._values[fields.get("key", "")] = fields.get("value", "")
                return [(rank, "cmd=put_result rc=0 msg=success")]
            case "get":
                value = self._values.get(fields.get("key", ""))
                found = "rc=-1 msg=not_found value=unknown" if value is None else f"rc=0 value={value}"
                return [(rank, f"cmd=get_result {found}")]
            case "abort":
                code = fields.get("exitcode", "")[:12]
                status = int(code) if code.removeprefix("-").isdecimal() else 1
                self.abort = self.abort or (rank, status_of_abort(status))
                return None
        line = {
            "init": "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": f"cmd=maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE}",
            "get_appnum": "cmd=appnum appnum=0",
            "get_my_kvsname": f"cmd=my_kvsname kvsname=hirsel_{self._secret}",
            "get_universe_size": f"cmd=universe_size size={self._size}",
        }.get(fields.get("cmd", ""))
        return [(rank, line)] if line else None

    def is_first_deserter(self, rank: int) -> bool:
        """Say whether this rank is the first to hang up unfinalized, leaving the others to wait for ever."""
        first = not (self._deserted or self.abort or rank in self._finalized)
        self._deserted |= first
        return first


def _fields(line: bytes) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in line.decode("latin-1").split())


async def serve(listener: socket.socket, world: World, on_desertion: Callable[[], object]) -> tuple[int, int]:
    """Serve until a rank aborts, and return it with its code. The ranks are then left waiting."""
    writers: dict[int, asyncio.StreamWriter] = {}
    aborted = asyncio.Event()

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            if not (admitted := world.admit(_fields(await asyncio.wait_for(reader.readline(), 30)))):
                return
            rank, lines = admitted[0], [admitted]
            writers[rank] = writer
            with contextlib.suppress(OSError):
                while True:
                    for each, line in lines:
                        writers[each].write(line.encode("latin-1") + b"\n")
                    if (answers := world.answer(rank, _fields(await reader.readline()))) is None:
                        break
                    lines = answers
            if world.abort:
                aborted.set()
                while await reader.readline():  # on a hang-up, MPICH's MPI_Abort would return
                    pass
            elif world.is_first_deserter(rank):
                on_desertion()

    server = await asyncio.start_server(attend, sock=listener, limit=8 * _LONGEST_VALUE, backlog=4096)
    with contextlib.closing(server):
        await aborted.wait()
    assert world.abort is not None
    return world.abort


async def _main() -> None:
    world = World(int(os.environ["PMI_ID"]), list(map(int, sys.argv[1:])))
    meeting = asyncio.create_task(world.met.wait())
    meeting.add_done_callback(lambda _: os.write(1, b"met\n"))
    os.write(1, b"%d %d\n" % await serve(socket.socket(fileno=0), world, lambda: os.write(1, b"deserted\n")))
    await asyncio.Event().wait()  # the keeper ends this process, after the ranks


if __name__ == "__main__":
    asyncio.run(_main())
