"""This module is a minimal HTTP client for the pool's API.

`http.client` takes longer to import than a short job takes to run, and the pool's answers always
state their length, so the little of HTTP that is needed is here.
"""

from __future__ import annotations

import contextlib
import json
import re
import select
import socket
from typing import Any, Protocol

from hirsel.model.errors import BadRequest, Unavailable, error_for
from hirsel.model.limits import MAX_REQUEST_BYTES

REQUEST_TIMEOUT = 60.0
_LARGE_BODY = 2**20
"""From this size on, a body is not copied to be sent together with its head."""


class Endpoint(Protocol):
    """An endpoint opens sockets to a controller."""

    def open(self) -> socket.socket:
        """Connect, or raise `Unavailable` and say why."""


class Connection:
    """This is one keep-alive HTTP connection, which carries one request at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.socket = endpoint.open()
        token = getattr(endpoint, "token", None)
        self._headers = "Host: hirsel\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")

    @property
    def broken(self) -> bool:
        """Say whether the peer has closed the connection. No request may be under way."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def request(
        self, method: str, path: str, body: Any = None, timeout: float | None = REQUEST_TIMEOUT
    ) -> Any:
        if isinstance(body, bytes):
            data, headers = body, self._headers + "Content-Type: application/octet-stream\r\n"
        else:
            data = b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
            headers = self._headers
        if len(data) > MAX_REQUEST_BYTES:
            raise BadRequest(
                f"the request has {len(data):,} bytes; the limit is {MAX_REQUEST_BYTES >> 20} MiB"
            )
        head = f"{method} {path} HTTP/1.1\r\n{headers}Content-Length: {len(data)}\r\n\r\n"
        try:
            self.socket.settimeout(timeout)
            with contextlib.suppress(BrokenPipeError):  # a refusal does not wait for the whole request
                for part in (head.encode() + data,) if len(data) < _LARGE_BODY else (head.encode(), data):
                    self.socket.sendall(part, socket.MSG_NOSIGNAL * (type(self.socket) is socket.socket))
            succeeded, answer = self._receive()
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError) and error.errno is None:  # with one, TCP itself gave up
                raise Unavailable(f"the controller gave no answer within {timeout:g} s") from None
            raise Unavailable(f"the connection to the controller broke: {error}") from None
        if not succeeded:
            raise error_for(answer["error"]["code"], answer["error"]["message"])
        return answer

    def _receive(self) -> tuple[bool, Any]:
        data = bytearray()
        while (end := data.find(b"\r\n\r\n")) < 0:
            data += self._more()
        length = re.search(rb"(?i)\r\ncontent-length: *([0-9]+)", bytes(data[:end]))
        while len(data) < end + 4 + (int(length[1]) if length else 0):
            data += self._more()
        if b"application/octet-stream" in data[:end]:
            return True, memoryview(data)[end + 4 :]
        return data[9:10] == b"2", json.loads(data[end + 4 :])

    def _more(self) -> bytes:
        if not (data := self.socket.recv(2**16)):
            raise ConnectionError("it was closed")
        return data

    def close(self) -> None:
        self.socket.close()


def ask(
    endpoint: Endpoint, method: str, path: str, body: Any = None, timeout: float | None = REQUEST_TIMEOUT
) -> Any:
    """Send one request, on a connection of its own."""
    with contextlib.closing(Connection(endpoint)) as connection:
        return connection.request(method, path, body, timeout)
