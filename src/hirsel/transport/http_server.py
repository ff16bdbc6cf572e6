"""This module serves JSON over HTTP with Tornado. The caller is identified before a body is read."""

from __future__ import annotations

import asyncio
import base64
import json
import logging
import mmap
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from types import CoroutineType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from weakref import WeakKeyDictionary

from tornado import httputil
from tornado.http1connection import HTTP1Connection
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream

from hirsel.home.users import own_name
from hirsel.model.errors import BadRequest, HirselError, NotFound, body_of, did_you_mean
from hirsel.model.limits import MAX_REQUEST_BYTES
from hirsel.model.routes import Route
from hirsel.model.text import quoted
from hirsel.model.units import format_size, parse_duration, parse_integer
from hirsel.transport.json_limits import check_value_count

logger = logging.getLogger(__name__)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
BINARY = "application/octet-stream"
_LONGEST_WAIT = 60.0
_LARGE_BODY = 2**20


class Caller(NamedTuple):
    """The identity and rights of whoever made a request."""

    name: str
    admin: bool
    owner: bool
    """The pool itself runs as this user."""
    read_only: bool = False
    token: str | None = None
    """The id of the token that the caller showed."""


class Document(NamedTuple):
    """An answer that is not JSON, or is already encoded."""

    content_type: str
    body: bytes


Identify = Callable[[IOStream, str | None], Caller]
"""This names the caller from a connection and an Authorization header, or raises for an unknown one."""


def only_the_owner(stream: IOStream, authorization: str | None) -> Caller:
    """Identify every caller as the owner, for a server that nobody else can reach."""
    return Caller(own_name(), admin=True, owner=True)


@dataclass(slots=True)
class Call:
    """One request as a handler sees it, with methods that parse its fields or raise `BadRequest`."""

    target: str
    """This is the part of the path that names a job, a node or the like."""
    fields: dict[str, Any]
    """These are the query's fields and the JSON body's together."""
    stream: IOStream
    caller: Caller
    timed_out: bool = False
    """The handler had no news yet, and would have waited longer if the caller had let it."""
    body: bytes | bytearray | memoryview = b""
    """This is the body of a request that is sent as `BINARY`. It is good until the request is answered."""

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

    def data(self) -> bytes:
        """Return the field `data`, which is sent in base64."""
        try:
            return base64.b64decode(self.fields.get("data", ""), validate=True)
        except (ValueError, TypeError):
            raise BadRequest("data must be base64") from None

    def choice(self, name: str, choices: tuple[Any, ...]) -> Any:
        if (value := self.fields.get(name)) is not None and value not in choices:
            raise BadRequest(f"{quoted(value)} is not a {name}{did_you_mean(str(value), choices)}")
        return value

    def duration(self, name: str) -> float | None:
        value = self.fields.get(name)
        return None if value is None else parse_duration(value, "--" + name.replace("_", "-"))

    def countdown(self) -> Callable[[], float]:
        """Return a function that a handler with no news asks for the seconds that it may still wait."""
        deadline = time.monotonic() + min(self.duration("wait") or 0.0, _LONGEST_WAIT)

        def time_left() -> float:
            self.timed_out = (left := deadline - time.monotonic()) <= 0
            return left

        return time_left


Handler = Callable[[Call], Any]
"""A handler returns a coroutine, or else the answer itself, which saves several turns of the loop."""
BoundRoute = tuple[str, str, Handler]
"""A bound route is a method, a pattern for the path, and a handler."""


def bind(
    routes: Iterable[Route],
    groups: Mapping[str, object],
    guard: Callable[[Route, Handler], Handler] = lambda route, handler: handler,
) -> list[BoundRoute]:
    """Give each route the handler that it names among `groups`."""
    return [
        (
            route.method,
            route.pattern(),
            guard(route, getattr(groups[route.group], route.handler.partition(".")[2])),
        )
        for route in routes
    ]


def find_route(routes: Sequence[BoundRoute], method: str, path: str) -> tuple[Handler, str]:
    for its_method, pattern, handler in routes:
        if its_method == method and (match := re.fullmatch(pattern, path)):
            return handler, match[1] if match.lastindex else ""
    raise NotFound(f"there is no route {method} {quoted(path)}")


class _Api(httputil.HTTPServerConnectionDelegate):
    """The HTTP application. It avoids Tornado's framework, which costs a submission more than scheduling."""

    def __init__(self, routes: Sequence[BoundRoute], limit: int, identify: Identify) -> None:
        self.routes, self.limit, self.identify = routes, limit, identify
        self._buffers: WeakKeyDictionary[IOStream, mmap.mmap] = WeakKeyDictionary()

    def buffer_for(self, stream: IOStream, size: int) -> mmap.mmap:
        """Return room for a large body. A connection keeps it, since fresh pages cost more than a copy."""
        for closed in [each for each in self._buffers if each.closed()]:
            del self._buffers[closed]
        if (buffer := self._buffers.get(stream)) is None or len(buffer) < size:
            buffer = self._buffers[stream] = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE)
        buffer.seek(0)
        return buffer

    def start_request(self, server_conn: object, request_conn: httputil.HTTPConnection) -> _Exchange:
        assert isinstance(request_conn, HTTP1Connection)
        return _Exchange(self, request_conn)


class _Exchange(httputil.HTTPMessageDelegate):
    """One request and its answer on a connection."""

    def __init__(self, api: _Api, connection: HTTP1Connection) -> None:
        self._api, self._connection = api, connection
        self._body = bytearray()
        self._large: mmap.mmap | None = None
        self._caller: Caller | None = None

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._method, (self._path, _, self._query) = start_line.method, start_line.path.partition("?")
        self._binary = headers.get("Content-Type") == BINARY
        length, limit = headers.get("Content-Length", "0"), self._api.limit
        try:
            caller = self._api.identify(self._connection.stream, headers.get("Authorization"))
        except HirselError as error:
            self._refuse(error, error.http_status)
            return
        if length.isdecimal() and (len(length) > 18 or int(length) > limit):
            self._refuse(BadRequest(f"the request is larger than the limit of {format_size(limit)}"), 413)
        elif self._method not in ("GET", "POST"):
            self._refuse(BadRequest("the API takes only GET and POST"), 405)
        else:
            self._caller = caller
            if self._binary and length.isdecimal() and int(length) >= _LARGE_BODY:
                self._large = self._api.buffer_for(self._connection.stream, int(length))

    def data_received(self, chunk: bytes) -> None:
        if self._large is None:
            self._body += chunk
        else:
            self._large.write(chunk)

    def finish(self) -> None:
        if self._caller is None:
            return
        try:
            handler, target = find_route(self._api.routes, self._method, self._path)
            raw, self._body = (self._body, bytearray()) if self._binary else (bytearray(), self._body)
            body = raw if self._large is None else memoryview(self._large)[: self._large.tell()]
            value = handler(Call(target, self._fields(), self._connection.stream, self._caller, body=body))
            if isinstance(value, CoroutineType):
                self._work = asyncio.create_task(self._reply_later(value))
                self._connection.set_close_callback(self._abandon)
            else:
                self._reply(value)
        except Exception as error:
            self._fail(error)

    def _abandon(self) -> None:
        self._work.cancel()

    async def _reply_later(self, value: Awaitable[Any]) -> None:
        try:
            self._reply(await value)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, HirselError):
            self._refuse(error, error.http_status)
        else:
            logger.error("%s %r failed", self._method, self._path, exc_info=error)
            self._refuse(HirselError(f"the controller failed ({error!r}); its log has the details"), 500)

    def _fields(self) -> dict[str, Any]:
        has_lines = self._path == "/v1/jobs" and (b'"lines"' in self._body or b'"rows"' in self._body)
        check_value_count(self._body, has_lines)
        try:
            body = json.loads(self._body or b"{}")
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"the request is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise BadRequest("the request must be a JSON object")
        query = self._query.encode("latin-1").decode(errors="replace")  # curl escapes none of it
        return dict(parse_qsl(query, keep_blank_values=True)) | body if query else body

    def _refuse(self, error: HirselError, status: int) -> None:
        self._reply(body_of(error), status)

    def _reply(self, value: Any, status: int = 200) -> None:
        if not isinstance(value, Document):
            value = Document("application/json", _encode(value).encode())
        headers = httputil.HTTPHeaders()
        headers["Content-Type"], headers["Content-Length"] = value.content_type, str(len(value.body))
        line = httputil.ResponseStartLine("HTTP/1.1", status, HTTPStatus(status).phrase)
        self._connection.set_close_callback(None)
        self._connection.write_headers(line, headers, None if self._method == "HEAD" else value.body)
        self._connection.finish()


def http_server(
    routes: Sequence[BoundRoute],
    limit: int = MAX_REQUEST_BYTES,
    identify: Identify = only_the_owner,
    **timeouts: Any,
) -> HTTPServer:
    """Make a server that listens nowhere, and is handed streams."""
    return HTTPServer(_Api(routes, limit, identify), max_body_size=limit, **timeouts)
