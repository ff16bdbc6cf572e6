"""`python -m hirsel.daemon.slurm.offline_api HOME`: answers one client of a Slurm pool between allocations.

It is the controller with no nodes, so it starts nothing. Its standard input is the client's connection,
and it holds the home's lock only for moments, so that an allocation can always take it.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import signal
import socket
import sys
import time
from functools import partial
from typing import Any

from tornado.iostream import IOStream

from hirsel.config.settings import load_settings
from hirsel.controller.api.accounts import AccountHandlers
from hirsel.controller.api.routing import guarded_routes
from hirsel.controller.authentication import Authenticator
from hirsel.controller.controller import Controller
from hirsel.controller.store.database import Database
from hirsel.controller.store.records import Store
from hirsel.controller.store.tokens import Tokens
from hirsel.home.files import read_json, try_lock, write_json
from hirsel.home.layout import Home
from hirsel.model.errors import Conflict, Moved, NotFound, Unavailable
from hirsel.model.routes import ROUTES
from hirsel.scheduling.state import events
from hirsel.slurm.record import may_still_run
from hirsel.transport.http_server import BoundRoute, Call, find_route, http_server

_LINGER = 0.1
"""The store stays open for this many seconds after a call, in case another follows."""
_LONGEST_HOLD = 2.0
"""After this many seconds the lock is released for a moment, however many calls follow."""
_LOCK_TIMEOUT = 30.0
_POLL_INTERVAL = 2.0
"""A long poll with no news is answered after this many seconds at most, so that its client asks again."""


class OfflineApi:
    """The API between allocations. It opens the store for a call, and closes it soon afterwards."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._routes: list[BoundRoute] = []
        """It is empty unless the lock is held and the store is open."""
        self._held = contextlib.ExitStack()
        self._opened_at = 0.0
        self._closer: asyncio.TimerHandle | None = None

    async def answer(self, method: str, call: Call) -> Any:
        wait = min(call.duration("wait") or 0.0, _POLL_INTERVAL)
        if self._closer:
            self._closer.cancel()
        try:
            routes = await self._open()
            try:
                handler, target = find_route(routes, method, call.target)
            except NotFound:
                raise Conflict("this needs a running pool, and no allocation is running") from None
            # The handler must not wait, as it holds the lock. The waiting is done below, without it.
            fields = call.fields | ({"wait": 0} if wait else {})
            call = Call(target, fields, call.stream, call.caller, body=call.body)
            answer = handler(call)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self._closer = asyncio.get_running_loop().call_later(_LINGER, self.close)
        if call.timed_out:
            await asyncio.sleep(wait)
        return answer

    async def _open(self) -> list[BoundRoute]:
        if self._routes and time.monotonic() - self._opened_at > _LONGEST_HOLD:
            self.close()
            await asyncio.sleep(_LINGER)
        if not self._routes:
            with contextlib.ExitStack() as held:
                held.callback(os.close, await self._lock())
                self._routes = self._load(held)
                self._held, self._opened_at = held.pop_all(), time.monotonic()
        return self._routes

    async def _lock(self) -> int:
        deadline, checked = time.monotonic() + _LOCK_TIMEOUT, None
        while True:
            lock = try_lock(self._home.controller_lock)
            record = read_json(self._home.controller_record) or {}
            if record != checked and may_still_run(checked := record):
                if lock is not None:
                    os.close(lock)
                raise Moved(f"the pool is starting in allocation {record['slurm']['job']}")
            if lock is not None:
                return lock
            if time.monotonic() > deadline:
                raise Unavailable(f"another process keeps {self._home.controller_lock} locked")
            await asyncio.sleep(0.02)

    def _load(self, held: contextlib.ExitStack) -> list[BoundRoute]:
        home = self._home
        database = held.enter_context(contextlib.closing(Database(home.store)))
        controller = Controller(home, load_settings({}).pool, Store(database), own_node="")
        controller.apply(events.Paused("no allocation is running; it waits for `hirsel up` in the next"))
        controller.apply_and_commit(events.AllocationEnded())
        if (record := read_json(home.controller_record) or {}).get("state") != "down":
            write_json(home.controller_record, record | {"state": "down"})
        accounts = AccountHandlers(
            controller, Authenticator(Tokens(database, controller.clock), (), shared=False), lambda: ([], "")
        )
        held.callback(controller.flush)
        return guarded_routes(controller, (route for route in ROUTES if route.offline), accounts=accounts)

    def close(self) -> None:
        self._routes = []
        self._held.close()


async def _serve(home: Home) -> None:
    offline_api, stream = OfflineApi(home), IOStream(socket.socket(fileno=0))
    routes = [(method, "(.*)", partial(offline_api.answer, method)) for method in ("GET", "POST")]
    http_server(routes).handle_stream(stream, ("", 0))
    while not stream.closed():
        await asyncio.sleep(0.05)
    offline_api.close()


if __name__ == "__main__":
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a thread that blocks them all may have started this
    if not os.fork():  # so that its client has no child to wait for
        asyncio.run(_serve(Home(sys.argv[1])))
