"""JSON over HTTP, on Dask's own Tornado. The caller is identified before a body is read."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import re
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakSet

from tornado import httputil, web
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream

from hirsel.home.files import remove_file
from hirsel.home.users import own_name
from hirsel.model.errors import BadRequest, HirselError, NotFound, did_you_mean
from hirsel.model.limits import MAX_REQUEST_BYTES
from hirsel.model.text import quoted
from hirsel.model.units import format_size, parse_duration, parse_integer

logger = logging.getLogger(__name__)
_LONGEST_WAIT = 60.0
_MOST_CONNECTIONS = 256
"""Of one user other than the pool's owner."""


class Caller(NamedTuple):
    name: str
    admin: bool
    owner: bool
    """The pool itself runs as this user."""
    read_only: bool = False


class Document(NamedTuple):
    """An answer that is not JSON."""

    content_type: str
    body: bytes


Identify = Callable[[IOStream, str | None], Caller]
"""From a connection and a request's Authorization header. It raises for a stranger."""
Meet = Callable[[IOStream, int], None]
"""Told the uid behind a new connection."""


def only_the_owner(stream: IOStream, authorization: str | None) -> Caller:
    """For a server that nobody else can reach."""
    return Caller(own_name(), admin=True, owner=True)


@dataclass(slots=True)
class Call:
    target: str
    """The part of the path that names a job or a node."""
    fields: dict[str, Any]
    """The query and the JSON body together."""
    stream: IOStream
    caller: Caller

    def flag(self, name: str) -> bool:
        value = self.fields.get(name) or False
        if value not in (True, False, "true", "false"):
            raise BadRequest(f"{name} must be true or false, not {quoted(value)}")
        return value in (True, "true")

    def integer(self, name: str, default: int, lowest: int = 0, highest: int = 10**18 - 1) -> int:
        value = self.fields.get(name)
        return default if value is None else parse_integer(value, name, lowest, highest)

    def text(self, name: str, longest: int) -> str:
        value = self.fields.get(name) or ""
        if not isinstance(value, str) or len(value) > longest:
            raise BadRequest(f"{name} must be text of at most {longest:,} characters")
        return value.encode(errors="backslashreplace").decode()

    def choice(self, name: str, choices: tuple[Any, ...]) -> Any:
        if (value := self.fields.get(name)) is not None and value not in choices:
            raise BadRequest(f"{quoted(value)} is not a {name}{did_you_mean(str(value), choices)}")
        return value

    def duration(self, name: str) -> float | None:
        value = self.fields.get(name)
        return None if value is None else parse_duration(value, "--" + name.replace("_", "-"))

    def deadline(self) -> float:
        """When a call that waits must answer, on the loop's clock."""
        return asyncio.get_running_loop().time() + min(self.duration("wait") or 0.0, _LONGEST_WAIT)


Route = tuple[str, str, Callable[[Call], Awaitable[Any]]]
"""The method, a pattern for the path, and what answers."""


def find_route(
    routes: Sequence[Route], method: str, path: str
) -> tuple[Callable[[Call], Awaitable[Any]], str]:
    for its_method, pattern, answer in routes:
        if its_method == method and (match := re.fullmatch(pattern, path)):
            return answer, match[1] if match.groups() else ""
    raise NotFound(f"there is no route {method} {quoted(path)}")


@web.stream_request_body
class _Handler(web.RequestHandler):
    def initialize(self, routes: Sequence[Route], limit: int, identify: Identify) -> None:
        self._routes, self._limit, self._identify = routes, limit, identify
        self._body = bytearray()
        self._work: asyncio.Task[Any] | None = None

    def prepare(self) -> None:
        self._stream = self.request.connection.stream  # type: ignore[union-attr]
        try:
            self._caller = self._identify(self._stream, self.request.headers.get("Authorization"))
        except HirselError as error:
            self._refuse(error, error.http_status)
            return
        length = self.request.headers.get("Content-Length", "0")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._limit):
            self._refuse(
                BadRequest(f"the request is larger than the limit of {format_size(self._limit)}"), 413
            )

    def data_received(self, chunk: bytes) -> None:
        self._body += chunk

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._work is not None:
            self._work.cancel()

    async def get(self) -> None:
        self._work = asyncio.create_task(self._answer())
        await asyncio.wait([self._work])

    post = get

    async def _answer(self) -> None:
        try:
            answer, target = find_route(self._routes, self.request.method or "", self.request.path)
            self._reply(await answer(Call(target, self._fields(), self._stream, self._caller)))
        except HirselError as error:
            self._refuse(error, error.http_status)
        except Exception as error:
            logger.exception("%s %r failed", self.request.method, self.request.path)
            self._refuse(HirselError(f"the controller failed ({error!r}); its log has the details"), 500)

    def _fields(self) -> dict[str, Any]:
        try:
            body = json.loads(self._body or b"{}")
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"the request is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise BadRequest("the request must be a JSON object")
        query = self.request.query_arguments
        return {name: values[-1].decode(errors="replace") for name, values in query.items()} | body

    def _refuse(self, error: HirselError, status: int) -> None:
        self.set_status(status)
        self._reply({"error": {"code": error.code, "message": str(error)}})

    def _reply(self, value: Any) -> None:
        if isinstance(value, Document):
            self.set_header("Content-Type", value.content_type)
            self.finish(value.body)
            return
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value, separators=(",", ":")))

    def write_error(self, status_code: int, **_: Any) -> None:
        """For what Tornado itself refuses, such as another method."""
        self._refuse(BadRequest(HTTPStatus(status_code).phrase), status_code)

    def compute_etag(self) -> None:
        return None


def http_server(
    routes: Sequence[Route],
    limit: int = MAX_REQUEST_BYTES,
    identify: Identify = only_the_owner,
    **timeouts: Any,
) -> HTTPServer:
    """A server that listens nowhere; it is handed streams."""
    application = web.Application(
        [(".*", _Handler, {"routes": routes, "limit": limit, "identify": identify})], log_function=_no_log
    )
    return HTTPServer(application, max_body_size=limit, **timeouts)


def _no_log(handler: web.RequestHandler | httputil.HTTPServerRequest) -> None:
    pass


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
        _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._serve(connection, uid)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()


def admitting(server: HTTPServer, meet: Meet | None) -> Callable[[socket.socket, int], None]:
    streams: dict[int, WeakSet[IOStream]] = {}

    def serve(connection: socket.socket, uid: int) -> None:
        theirs = streams.setdefault(uid, WeakSet())
        if uid != os.geteuid() and sum(not each.closed() for each in theirs) >= _MOST_CONNECTIONS:
            connection.close()
            return
        theirs.add(stream := IOStream(connection))
        if meet:
            meet(stream, uid)
        server.handle_stream(stream, ("", 0))

    return serve


def owner_socket(path: str, server: HTTPServer, meet: Meet | None) -> PeerSocket:
    """It serves this process's user alone, whatever becomes of the file's mode."""
    admit = admitting(server, meet)
    return PeerSocket(
        path, 0o600, lambda peer, uid: admit(peer, uid) if uid == os.geteuid() else peer.close()
    )
