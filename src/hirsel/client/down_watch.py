"""This module hears of `hirsel down` for a client that cannot read the pool's home."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable

from hirsel.client.http import Connection
from hirsel.client.line import LONG_POLL, Line
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError, Unavailable

_PAUSE = 0.5
_PAUSE_AFTER_REFUSAL = 60.0
"""A controller of an earlier release refuses the question, until it is upgraded."""


class DownWatch:
    """While this is open, its line stops waiting for a controller that has said that it goes down.

    Mere silence may be a restart, so the controller must be listened to before it goes. `on_down`
    is called, in the watch's thread, whenever the controller says so.
    """

    def __init__(self, line: Line, on_down: Callable[[], object] = lambda: None) -> None:
        self._line, self._on_down, self._closed = line, on_down, threading.Event()
        self._connection: Connection | None = None
        in_background(self._watch)

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        while not self._closed.is_set():
            try:
                with contextlib.suppress(Unavailable, OSError):
                    self._listen()
            except HirselError:  # the client's own calls report a refusal
                self._line.told_of_down = False
                self._closed.wait(_PAUSE_AFTER_REFUSAL)
            else:
                self._closed.wait(_PAUSE)
        self._line.told_of_down = False

    def _listen(self) -> None:
        self._connection = Connection(self._line.location)
        with contextlib.closing(self._connection):
            while not self._closed.is_set():
                wait = 0 if self._line.told_of_down else LONG_POLL  # it may be up again
                self._line.told_of_down = self._connection.request("GET", "/v1/down", {"wait": wait})["down"]
                if self._line.told_of_down:
                    self._on_down()
                    return
