"""This module holds the channel that leads to the port of a rank's server."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from hirsel.model.channels import Answer, Event
from hirsel.node.keeper.channels.channel import Channel
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.server_ports import NoServer, server_address
from hirsel.node.keeper.stdin import Stdin


class _Sender(Stdin):
    """The end of its input shuts one direction of the connection."""

    def close(self) -> None:
        if self.descriptor is not None:
            with socket.socket(fileno=self.descriptor) as connection, contextlib.suppress(OSError):
                self.descriptor = None
                connection.shutdown(socket.SHUT_WR)


class Connection(Channel):
    """This channel is a connection that the keeper makes, and so that the job's user makes."""

    def __init__(self, rank: Rank, poller: Poller) -> None:
        super().__init__(rank, poller)
        if rank.port is None:
            raise NoServer("it has no port")
        self._port = rank.port.number
        family, host = server_address(self._port)
        self._connecting: socket.socket | None = socket.socket(family)
        self._connecting.setblocking(False)
        self._connecting.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connecting.connect_ex((host, self._port))
        self._sinks.append(_Sender(os.dup(self._connecting.fileno())))
        poller.set(self._connecting.fileno(), self._on_connect, read=False, write=True)

    def step(self, answer: Callable[[int, Answer], None]) -> None:
        if self._connecting is None:
            self.finished = not self._sources
            super().step(answer)

    def close(self) -> None:
        if self._connecting is not None:
            self._poller.forget(self._connecting.fileno())
            self._connecting.close()
            self._connecting = None
        super().close()

    def _on_connect(self) -> None:
        assert self._connecting is not None
        if error := self._connecting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._add(Event(problem=f"cannot connect to port {self._port}: {os.strerror(error)}"))
            self.close()
        else:
            self._poller.forget(self._connecting.fileno())
            self._add_source(self._connecting.detach(), 0, 1)
            self._connecting = None
