"""This module opens the socket at which every user of a machine finds a shared pool."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import ssl
import threading
from collections.abc import Callable

from hirsel.client.endpoints import SocketEndpoint
from hirsel.client.http import Connection, Endpoint
from hirsel.home.files import remove_file, write_file
from hirsel.home.layout import SHARED_HOME, SHARED_SOCKET, Home
from hirsel.home.users import name_of
from hirsel.model.errors import BadRequest, Conflict, HirselError, Unavailable, Unidentified, body_of
from hirsel.transport.unix_sockets import PeerSocket

_MAX_CONNECTIONS = 256
"""One user may have this many connections through a joined node."""


def settle_sharing(home: Home, wanted: bool | None) -> bool:
    """Return whether the pool is shared. Once it has been, it stays so until told otherwise."""
    if wanted and os.geteuid() != 0:
        raise BadRequest("a shared pool runs each job as its submitter, so it must be started by root")
    if wanted:
        _check_unclaimed(home)
        write_file(home.shared_mark, b"")
    elif wanted is not None:
        stop_sharing(home)
    return os.path.exists(home.shared_mark)


def stop_sharing(home: Home) -> None:
    remove_file(home.shared_mark)
    if os.path.realpath(SHARED_HOME) == os.path.realpath(home.path):
        remove_file(SHARED_SOCKET)
        remove_file(SHARED_HOME)


def open_shared_socket(home: Home, serve: Callable[[socket.socket, int], None]) -> PeerSocket:
    """Open the socket. It outlives the pool, so that users are told, and start no pools of their own."""
    _check_unclaimed(home)
    os.makedirs(folder := os.path.dirname(SHARED_SOCKET), exist_ok=True)
    os.chmod(folder, 0o755)
    remove_file(SHARED_HOME)
    os.symlink(home.path, SHARED_HOME)
    return PeerSocket(SHARED_SOCKET, 0o666, serve)


def _check_unclaimed(home: Home) -> None:
    with contextlib.suppress(Unavailable):
        SocketEndpoint(SHARED_SOCKET).open().close()
        raise Conflict(
            f"this machine is in another shared pool, whose home is {os.path.realpath(SHARED_HOME)}"
        )


class Relay:
    """A joined node's proxy. It passes each user's connection to the controller, and names the user."""

    def __init__(self, controller: Endpoint) -> None:
        self._controller = controller
        self._slots: dict[int, threading.Semaphore] = {}

    def serve(self, connection: socket.socket, uid: int) -> None:
        slots = self._slots.setdefault(uid, threading.Semaphore(_MAX_CONNECTIONS))
        if slots.acquire(blocking=False):
            threading.Thread(target=self._relay, args=(connection, uid, slots), daemon=True).start()
        else:
            connection.close()

    def _relay(self, near: socket.socket, uid: int, slots: threading.Semaphore) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            cleanup.callback(slots.release)
            cleanup.enter_context(near).setblocking(True)
            try:
                if (user := name_of(uid)) is None:
                    raise Unidentified(f"the user {uid} has no name on this node")
                far = cleanup.enter_context(contextlib.closing(Connection(self._controller)))
                far.request("POST", "/v1/act-for", {"user": user})
            except HirselError as error:
                _refuse(near, error)
                return
            far.socket.settimeout(None)
            _splice(near, far.socket)


def _splice(near: socket.socket, far: socket.socket) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(near, selectors.EVENT_READ, (near, far))
        selector.register(far, selectors.EVENT_READ, (far, near))
        while True:
            for key, _ in selector.select():
                source, sink = key.data
                while True:
                    if not (data := source.recv(2**16)):
                        return
                    sink.sendall(data)
                    if not (isinstance(source, ssl.SSLSocket) and source.pending()):
                        break


def _refuse(near: socket.socket, error: HirselError) -> None:
    body = json.dumps(body_of(error)).encode()
    near.sendall(b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n%s" % (error.http_status, len(body), body))
    near.shutdown(socket.SHUT_WR)
    near.settimeout(5)
    while near.recv(2**16):  # or its sender would be cut off before it read this
        pass
