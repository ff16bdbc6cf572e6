"""This module hears of `hirsel down` for a client that cannot read the pool's home."""

from __future__ import annotations

import contextlib
import socket
import threading

from hirsel.client.http import Connection
from hirsel.client.line import LONG_POLL, Line
from hirsel.model.errors import HirselError, Unavailable

_PAUSE = 0.5


class DownWatch:
    """While this is open, its line stops waiting for a controller that has said that it goes down.

    Mere silence may be a restart, so the controller must be listened to before it goes.
    """

    def __init__(self, line: Line) -> None:
        self._line, self._closed = line, threading.Event()
        self._connection: Connection | None = None
        threading.Thread(target=self._watch, name="hirsel-down-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        with contextlib.suppress(HirselError):  # the client's own calls report a refusal
            while not self._closed.is_set():
                with contextlib.suppress(Unavailable):
                    self._listen()
                self._closed.wait(_PAUSE)
        self._line.told_of_down = False

    def _listen(self) -> None:
        self._connection = Connection(self._line.location)
        with contextlib.closing(self._connection):
            while not self._closed.is_set():
                wait = 0 if self._line.told_of_down else LONG_POLL  # it may be up again
                self._line.told_of_down = self._connection.request("GET", "/v1/down", {"wait": wait})["down"]
                if self._line.told_of_down:
                    return
