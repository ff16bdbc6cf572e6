"""This module passes the page's calls on to the pool."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hirsel.client.endpoints import OfflineEndpoint
from hirsel.client.location import BetweenAllocations, Location
from hirsel.model.errors import HirselError, Unavailable, body_of

FRESH_FOR = 1.0
_TIMEOUT = 20.0


class Answer(NamedTuple):
    status: int
    content_type: str
    body: bytes


def refusal(error: HirselError) -> Answer:
    body = json.dumps(body_of(error))
    return Answer(error.http_status, "application/json", body.encode())


class Relay:
    """The dashboard's client of the pool. However many browsers ask the same, it asks once a second."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._idle: list[http.client.HTTPConnection] = []
        self._threads = ThreadPoolExecutor(16)
        self._recent: dict[str, tuple[float, asyncio.Future[Answer]]] = {}

    async def look(self, path: str) -> tuple[Answer, float]:
        """Return a recent answer, and the seconds until there will be a newer one."""
        now = time.monotonic()
        self._recent = {key: (at, x) for key, (at, x) in self._recent.items() if now < at or not x.done()}
        if path not in self._recent:
            self._recent[path] = now + FRESH_FOR, self._start("GET", path, b"")
        stale_at, coming = self._recent[path]
        return await asyncio.shield(coming), max(0.0, stale_at - time.monotonic())

    async def post(self, path: str, body: bytes) -> Answer:
        return await self._start("POST", path, body)

    async def look_as(self, token: str, path: str) -> Answer:
        """Ask with the caller's token. Only a controller is asked, since the offline API checks no token."""
        return await asyncio.wrap_future(self._threads.submit(self._ask_as, token, path))

    def forget(self) -> None:
        self._recent = {}

    def _start(self, method: str, path: str, body: bytes) -> asyncio.Future[Answer]:
        headers = _bearing(self._location.token)
        return asyncio.wrap_future(self._threads.submit(self._ask, method, path, body, headers))

    def _ask_as(self, token: str, path: str) -> Answer:
        with contextlib.closing(http.client.HTTPConnection("hirsel")) as connection:
            try:
                _attach(connection, self._location.open())
                return _exchange(connection, "GET", path, b"", _bearing(token))
            except HirselError as error:
                return refusal(error)
            except (OSError, http.client.HTTPException) as error:
                return _silence(error)

    def _ask(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> Answer:
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection, reused = http.client.HTTPConnection("hirsel"), False
            try:
                if not reused:
                    _attach(connection, self._open())
                answer = _exchange(connection, method, path, body, headers)
            except HirselError as error:
                return refusal(error)
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if reused and not isinstance(error, TimeoutError):  # as after a restart of the controller
                    continue
                return _silence(error)
            if answer.status in (200, 400, 404) and connection.sock:
                self._idle.append(connection)
            else:
                connection.close()
            return answer

    def _open(self) -> socket.socket:
        try:
            return self._location.open()
        except BetweenAllocations:
            assert self._location.home is not None
            return OfflineEndpoint(self._location.home).open()


def _bearing(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _attach(connection: http.client.HTTPConnection, opened: socket.socket) -> None:
    connection.auto_open = False  # its host is only a name for the header
    connection.sock = opened
    opened.settimeout(_TIMEOUT)


def _exchange(
    connection: http.client.HTTPConnection, method: str, path: str, body: bytes, headers: dict[str, str]
) -> Answer:
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return Answer(response.status, response.getheader("Content-Type", ""), response.read())


def _silence(error: Exception) -> Answer:
    return refusal(Unavailable(f"the controller does not answer: {error}"))
