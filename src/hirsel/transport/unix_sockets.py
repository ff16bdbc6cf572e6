"""This module accepts connections on Unix sockets, and learns from the kernel which user made each."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import struct
from collections.abc import Callable
from weakref import WeakSet

from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream

from hirsel.home.files import remove_file

logger = logging.getLogger(__name__)
_MOST_CONNECTIONS = 256
"""Each user other than the pool's owner may have this many connections."""
OnConnect = Callable[[IOStream, int], None]
"""This is called with each new connection and the uid behind it."""


class PeerSocket:
    """A Unix socket that tells `serve` the uid behind each connection, as the kernel gives it."""

    def __init__(self, path: str, mode: int, serve: Callable[[socket.socket, int], None]) -> None:
        self.path, self._serve = path, serve
        remove_file(path)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        os.chmod(path, mode)
        self._socket.listen(1024)
        self._socket.setblocking(False)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # as with no descriptor left; the caller waits in the socket's backlog
            logger.warning("cannot accept a connection: %s", error.strerror)
            asyncio.get_running_loop().remove_reader(self._socket)
            asyncio.get_running_loop().call_later(0.2, self._accept_again)
            return
        _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._serve(connection, uid)

    def _accept_again(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()


def admitting(server: HTTPServer, on_connect: OnConnect | None) -> Callable[[socket.socket, int], None]:
    """Return a function that hands each connection to the server, unless its user has too many."""
    streams: dict[int, WeakSet[IOStream]] = {}

    def serve(connection: socket.socket, uid: int) -> None:
        theirs = streams.setdefault(uid, WeakSet())
        if uid != os.geteuid() and sum(not each.closed() for each in theirs) >= _MOST_CONNECTIONS:
            connection.close()
            return
        theirs.add(stream := IOStream(connection))
        if on_connect:
            on_connect(stream, uid)
        server.handle_stream(stream, ("", 0))

    return serve


def owner_socket(path: str, server: HTTPServer, on_connect: OnConnect | None) -> PeerSocket:
    """Open a socket that serves only this process's user, whatever becomes of the file's mode."""
    admit = admitting(server, on_connect)
    return PeerSocket(
        path, 0o600, lambda peer, uid: admit(peer, uid) if uid == os.geteuid() else peer.close()
    )
