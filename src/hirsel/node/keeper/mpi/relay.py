"""A relay stands between one rank and its DVM's daemon, and passes on every byte.

From there the keeper sees whether the rank joined its world, waits in `MPI_Init` or called `MPI_Abort`. It
also keeps the rank from hearing that the daemon has hung up, on which it would exit with no time to save.
"""

from __future__ import annotations

import contextlib
import re
import socket
import time

from hirsel.model.mpi import status_of_abort
from hirsel.node.keeper.poller import Poller
from hirsel.node.launch.protocol import clock

_URI = re.compile(rb"(.*;tcp4://)([0-9.]+):([0-9]+)")
_ABORT, _FENCE = b"\0\0\0\0\x02\x01\x02", b"\0\0\0\0\x02\x03\x02"
"""Each is the padding that ends a PMIx header, and how that request begins, from PMIx 4 on."""
_CHUNK = 2**18


def is_abort(data: bytes) -> bool:
    return _ends_in(data, _ABORT)


def _ends_in(data: bytes, request: bytes) -> bool:
    """Say whether the data ends in such a request. Its caller awaits an answer, so nothing follows it."""
    at = data.rfind(request)
    return at >= 12 and int.from_bytes(data[at - 4 : at], "big") == len(data) - at - 4


def abort_code(data: bytes) -> int:
    """Decode the exit code, which has seven bits to a byte, lowest first, with its sign in the lowest bit."""
    packed = 0
    for at, byte in enumerate(data.rpartition(_ABORT)[2][:5]):
        packed |= (byte & 127) << 7 * at
        if byte < 128:
            break
    return ~(packed >> 1) if packed & 1 else packed >> 1


class Relay:
    """A relay is a local port that passes one rank's PMIx connections on to its daemon."""

    def __init__(self, poller: Poller) -> None:
        self.used = False
        self.initializing_since: float | None = None
        """This is set while the rank's first fence, which is that of `MPI_Init`, has had no answer."""
        self._has_fenced = False
        self.aborted_at: float | None = None
        self.abort_status: int | None = None
        self._poller = poller
        self._listener: socket.socket | None = None
        self._pairs: set[_Pair] = set()

    def divert(self, wiring: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Return the same variables, but leading to this relay."""
        uris = {name: found for name, value in wiring.items() if (found := _URI.fullmatch(value))}
        if not uris:
            self.used = True  # for all that can be known
            return wiring
        _, host, port = next(iter(uris.values())).groups()
        self._daemon = host.decode(), int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._poller.set(self._listener.fileno(), self._accept)
        here = self._listener.getsockname()[1]
        return wiring | {name: b"%s127.0.0.1:%d" % (found[1], here) for name, found in uris.items()}

    def close(self) -> None:
        for pair in list(self._pairs):
            pair.close()
        if self._listener is not None:
            self._poller.forget(self._listener.fileno())
            self._listener.close()
            self._listener = None

    def observe(self, data: bytes, from_rank: bool) -> None:
        """Note an abort, or the start or end of the wait in `MPI_Init`, in data that is passed on."""
        if not from_rank:
            self.initializing_since = None
        elif is_abort(data):
            self.aborted_at = self.aborted_at or time.time()
            self.abort_status = status_of_abort(abort_code(data))
        elif not self._has_fenced and _ends_in(data, _FENCE):
            self._has_fenced, self.initializing_since = True, clock()

    def _accept(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            rank = undo.enter_context(self._listener.accept()[0])
            self.used = True
            daemon = undo.enter_context(socket.create_connection(self._daemon, 1))
            self._pairs.add(_Pair(self, self._poller, rank, daemon))
            undo.pop_all()


class _Pair:
    def __init__(self, relay: Relay, poller: Poller, rank: socket.socket, daemon: socket.socket) -> None:
        self._relay, self._poller, self._rank, self._daemon = relay, poller, rank, daemon
        self._unsent = {rank: b"", daemon: b""}
        self._daemon_gone = False
        for end in (rank, daemon):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._pump()

    def close(self) -> None:
        self._relay._pairs.discard(self)
        for end in (self._rank, self._daemon):
            self._poller.forget(end.fileno())
            end.close()

    def _pump(self) -> None:
        rank, daemon, unsent = self._rank, self._daemon, self._unsent
        if not self._daemon_gone and not self._carry(daemon, rank):
            self._daemon_gone, unsent[daemon] = True, b""
        # A rank that asks something of a daemon that has gone would wait for ever.
        if not self._carry(rank, daemon) or (self._daemon_gone and unsent[daemon]):
            self.close()
            return
        live = not self._daemon_gone
        self._poller.set(rank.fileno(), self._pump, not unsent[daemon], bool(unsent[rank]))
        self._poller.set(
            daemon.fileno(), self._pump, live and not unsent[rank], live and bool(unsent[daemon])
        )

    def _carry(self, source: socket.socket, sink: socket.socket) -> bool:
        """Move what can be moved, and say whether both ends are still there."""
        try:
            if not self._unsent[sink]:
                if not (data := source.recv(_CHUNK)):
                    return False
                self._unsent[sink] = data
                self._relay.observe(data, from_rank=source is self._rank)
            if not (sink is self._daemon and self._daemon_gone):
                self._unsent[sink] = self._unsent[sink][sink.send(self._unsent[sink]) :]
        except BlockingIOError:
            pass
        except OSError:
            return False
        return True
