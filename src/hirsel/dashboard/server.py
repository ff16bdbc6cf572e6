"""This module serves the page's files and the relayed routes. A stolen link cannot start a job."""

from __future__ import annotations

import http
import re
from importlib import resources
from typing import Any

from tornado import web

from hirsel.dashboard.guard import KEY_HEADER, Guard
from hirsel.dashboard.relay import Answer, Relay, refusal
from hirsel.model.errors import BadRequest, Denied, HirselError, NotFound, Unidentified
from hirsel.model.routes import ROUTES

LONGEST_REQUEST = 2**16
_RELAYED = {
    method: "|".join(route.pattern(parameter) for route in ROUTES if route.relayed and route.method == method)
    for method, parameter in (("GET", r"[-\w.]+"), ("POST", "[0-9.]+"))
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "Hirsel",
}


class _Handler(web.RequestHandler):
    """The handler of every request. It knows a path by its end, as a proxy may or may not strip a prefix."""

    def initialize(self, guard: Guard, relay: Relay, files: dict[str, Answer]) -> None:
        self._guard, self._relay, self._files = guard, relay, files

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    async def get(self) -> None:
        try:
            self._guard.check_host(self.request.host)
            self._send(await self._answer())
        except HirselError as error:
            self._send(refusal(error))

    post = get

    async def _answer(self) -> Answer:
        request = self.request
        name = request.path.rpartition("/")[2] or "index.html"
        api = re.fullmatch(r".*(/v1/.+)", request.path)
        if request.method == "GET" and name in self._files and KEY_HEADER not in request.headers:
            return self._files[name]
        if api and (name != "metrics" or KEY_HEADER in request.headers):
            self._guard.check_origin(request.headers)
            self._guard.check_key(request.headers)
            return await self._call(api[1])
        if request.method == "GET" and name == "metrics":
            self._guard.check_origin(request.headers)
            if not (
                token := re.fullmatch(r"(?i)bearer +([a-z0-9]+)", request.headers.get("Authorization", ""))
            ):
                raise Unidentified("metrics need a Bearer token, from `hirsel token create --read-only`")
            return await self._relay.look_as(token[1], "/metrics")
        raise NotFound("there is no such page; the dashboard's address ends with a slash")

    async def _call(self, path: str) -> Answer:
        request = self.request
        if not re.fullmatch(r"[!-~]*", request.query):
            raise BadRequest("the query must be percent-encoded")
        if not re.fullmatch(_RELAYED[str(request.method)], path, re.ASCII):
            raise Denied("through the dashboard you can only look, read logs and cancel")
        if request.method == "GET":
            answer, fresh_for = await self._relay.look(f"{path}?{request.query}")
            self.set_header("X-Fresh-For", f"{fresh_for:.3f}")
            return answer
        answer = await self._relay.post(f"{path}?{request.query}", request.body)
        if path.endswith("/cancel"):
            self._relay.forget()
        return answer

    def _send(self, answer: Answer) -> None:
        self.set_status(answer.status)
        self.set_header("Content-Type", answer.content_type or "application/json")
        self.finish(answer.body)

    def write_error(self, status_code: int, **_: Any) -> None:
        self._send(refusal(BadRequest(http.HTTPStatus(status_code).phrase))._replace(status=status_code))

    def compute_etag(self) -> None:
        return None


def application(guard: Guard, relay: Relay) -> web.Application:
    """Make the application. Files are read once, so an upgrade under a dashboard mixes no releases."""
    files = {
        file.name: Answer(200, f"{_TYPES[suffix]}; charset=utf-8", file.read_bytes())
        for file in (resources.files("hirsel") / "web").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _TYPES
    }
    parts = {"guard": guard, "relay": relay, "files": files}
    return web.Application([(".*", _Handler, parts)], log_function=lambda handler: None)
