"""This module passes the connections of a joined node's users on to the controller of a shared pool."""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
import ssl
import threading

from hirsel.client.http import Connection, Endpoint
from hirsel.home.users import name_of
from hirsel.model.errors import HirselError, Unidentified, body_of

_MAX_CONNECTIONS = 256
"""One user may have this many connections through a joined node."""


class UserProxy:
    """The proxy opens a connection to the controller for each of a user's own, and says whose it is."""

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
