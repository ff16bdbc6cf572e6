"""This module brings a job's port to this machine's loopback, with one channel for each connection."""

from __future__ import annotations

import contextlib
import errno
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from hirsel.client.channels import CHUNK, Channel
from hirsel.client.down_watch import DownWatch
from hirsel.client.jobs import path_of
from hirsel.client.line import Line, is_unknown_route
from hirsel.home.port_claims import claim
from hirsel.home.threads import in_background
from hirsel.model.errors import BadRequest, Conflict, HirselError, NotFound
from hirsel.model.units import parse_integer

HOST = "127.0.0.1"
MOST_CONNECTIONS, MOST_IN_A_SHARED_POOL = 256, 100
"""Further connections wait. Each takes up to two of the 256 that a shared pool allows one user."""


class Forward:
    """A forward listens at `url`, and passes each connection to the job's port until it is closed.

    It waits for the job to start, and follows it from one attempt to the next. `on_problem` is told why it
    waits, and why a connection failed.
    """

    def __init__(
        self,
        line: Line,
        job: str,
        local_port: int | None,
        timeout: float | None = None,
        on_problem: Callable[[str], None] = lambda text: None,
    ) -> None:
        wanted = None if local_port is None else parse_integer(local_port, "the local port", 0, 65535)
        self._line, self._job, self._on_problem = line, job, on_problem
        self._down_watch = DownWatch(line)
        try:
            self.server = _begin(line, job) or self._await_start(timeout)
            shared = line.request("GET", "/v1/me")["shared"]
            self._listener, self._claim = (
                _listen_like(self.server["port"]) if wanted is None else _listen(wanted)
            )
        except BaseException:
            self._down_watch.close()
            raise
        self._room = threading.Semaphore(MOST_IN_A_SHARED_POOL if shared else MOST_CONNECTIONS)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"
        self._open: set[socket.socket] = set()
        self._sending: set[socket.socket] = set()
        """These are the open connections that the server has not finished with."""
        self._closed = False
        in_background(self._accept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self._closed = True
        for each in (self._listener, *list(self._open)):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._down_watch.close()
        if self._claim:
            self._claim.close()

    def drain(self) -> None:
        """Wait until all that an ended job had sent has been passed on."""
        while self._sending:
            time.sleep(0.05)

    def _await_start(self, timeout: float | None) -> dict[str, Any]:
        """Wait before listening, or this could take the very port that the job is to have."""
        began, told = time.monotonic(), False
        while not (view := self._line.persist("GET", path_of(self._job)))["server"]:
            if view["state"] not in ("queued", "running"):
                raise Conflict(
                    f"job {self._job} has ended as {view['state']}: {view['reason'] or 'it exited'}"
                )
            if timeout is not None and time.monotonic() > began + timeout:
                raise TimeoutError(f"job {self._job} has not started after {timeout:g} s")
            if not told and (told := time.monotonic() > began + 1):
                self._on_problem(f"job {self._job} waits: {view['reason'] or 'it is starting'}")
            time.sleep(0.2)
        return dict(view["server"])

    def _accept(self) -> None:
        while self._room.acquire() and not self._closed:
            try:
                local = self._listener.accept()[0]
            except OSError as error:
                self._room.release()
                if not self._closed:
                    self._on_problem(f"cannot accept a connection: {error.strerror}")
                    time.sleep(0.1)
            else:
                self._open.add(local)
                self._sending.add(local)
                in_background(self._serve, local)

    def _serve(self, local: socket.socket) -> None:
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.closing(Channel.open(self._line, self._job, "forward/connect", {})) as channel:
                upload = in_background(self._upload, local, channel)
                for event in channel.events():
                    if event.problem:
                        raise Conflict(f"cannot reach job {self._job}: {event.problem}")
                    local.sendall(event.data, socket.MSG_NOSIGNAL)
                local.shutdown(socket.SHUT_WR)
                self._sending.discard(local)
                upload.join()
        except (HirselError, OSError) as error:
            if isinstance(error, HirselError) and not self._closed:
                self._on_problem(str(error))
            with contextlib.suppress(OSError):  # a reset, so that half an answer does not pass for a whole
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                local.shutdown(socket.SHUT_RD)
        finally:
            self._open.discard(local)
            self._sending.discard(local)
            local.close()
            self._room.release()

    def _upload(self, local: socket.socket, channel: Channel) -> None:
        try:
            while channel.write(data := local.recv(CHUNK), last=not data) and data:
                pass
        except (HirselError, OSError):
            channel.close()
        if self._closed:
            channel.close()


def _begin(line: Line, job: str) -> dict[str, Any] | None:
    try:
        server: dict[str, Any] | None = line.request("POST", path_of(job) + "/forward", {})["server"]
    except NotFound as error:
        if is_unknown_route(error):
            raise Conflict("the pool's controller is of an earlier release, which has no --port") from None
        raise
    return server


def _listen_like(port: int) -> tuple[socket.socket, socket.socket | None]:
    """Prefer the job's own number, with which the links that its server prints work here too."""
    try:
        return _listen(port)
    except BadRequest:
        return _listen(0)


def _listen(port: int) -> tuple[socket.socket, socket.socket | None]:
    """Listen on a port that no job of this machine has, or a forward could lead to itself."""
    if (mark := claim(port) if port else None) is None and port:
        raise BadRequest(
            f"a job or a forward already has {HOST}:{port}; connect to that, or choose another port"
        )
    try:
        return socket.create_server((HOST, port), backlog=socket.SOMAXCONN), mark
    except OSError as error:
        if mark:
            mark.close()
        causes = {errno.EADDRINUSE: "it is in use", errno.EACCES: "only root may"}
        raise BadRequest(f"cannot listen on port {port}: {causes.get(error.errno or 0, error)}") from None
