"""This is the dashboard's process. It takes its lock and port, records its link, and ends with its pool."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import sys

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from hirsel.client.down_watch import DownWatch
from hirsel.client.line import Line
from hirsel.client.location import Location
from hirsel.dashboard.guard import Guard
from hirsel.dashboard.paths import Options, Place
from hirsel.dashboard.relay import Relay
from hirsel.dashboard.server import LONGEST_REQUEST, application
from hirsel.home.files import read_json, try_lock, write_json
from hirsel.model.addresses import format_address
from hirsel.model.errors import BadRequest, Conflict, HirselError
from hirsel.slurm.record import is_slurms


def _bind(options: Options, place: Place) -> list[socket.socket]:
    """Bind the port. With none given, prefer the one used before, so that tunnels and bookmarks last."""
    if not options.port and (before := read_json(place.record)):
        with contextlib.suppress(OSError):
            return bind_sockets(before["port"], options.host)
    try:
        return bind_sockets(options.port, options.host)
    except OSError as error:
        address = format_address(options.host, options.port)
        raise BadRequest(f"cannot listen on {address}: {error.strerror}") from None


async def _serve(line: Line, options: Options, foreground: bool) -> None:
    location = line.location
    place = Place(location)
    try:
        os.makedirs(place.folder, 0o700, exist_ok=True)
        lock = try_lock(place.lock)
    except OSError as error:
        raise HirselError(f"cannot use {place.folder}: {error.strerror}; set XDG_STATE_HOME") from None
    if lock is None:
        raise Conflict("your dashboard already runs; `hirsel dashboard --stop` stops it")
    tls, fingerprint = None, None
    if options.tls:
        from hirsel.dashboard.certificate import server_context

        tls, fingerprint = server_context(options, place)
    sockets, key, hostname = _bind(options, place), secrets.token_urlsafe(24), os.uname().nodename
    port = sockets[0].getsockname()[1]
    HTTPServer(
        application(Guard(key, (hostname, options.host), options.url), Relay(location)),
        ssl_options=tls,
        max_body_size=LONGEST_REQUEST,
        idle_connection_timeout=60,
        body_timeout=60,
    ).add_sockets(sockets)
    host = hostname if options.host in ("0.0.0.0", "::") else options.host
    address = options.url or f"http{'s' * options.tls}://{format_address(host, port)}/"
    record = {"url": f"{address}#key={key}", "pid": os.getpid(), "host": host, "port": port}
    write_json(place.record, record | {"fingerprint": fingerprint, "options": options})
    if foreground:
        print(record["url"], flush=True)
    else:
        with open(place.log, "wb") as log:  # which also tells the starter that it is ready
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    os.chdir("/")
    down, loop = asyncio.Event(), asyncio.get_running_loop()
    with contextlib.closing(DownWatch(line, lambda: loop.call_soon_threadsafe(down.set))):
        while os.fstat(lock).st_nlink and os.path.exists(place.lock) and not _is_down(location):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(down.wait(), 2)
                return


def _is_down(location: Location) -> bool:
    """Say whether the pool is down for good. A Slurm pool that is down still takes jobs, and shows them."""
    with contextlib.suppress(HirselError):
        record = read_json(location.home.controller_record) if location.home else None
        return record is not None and record.get("state") == "down" and not is_slurms(record)
    return False


def main(pool: str | None, options: Options, foreground: bool) -> int:
    os.umask(0o077)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not foreground and os.fork():  # so that it is nobody's child
        return 0
    try:
        asyncio.run(_serve(Line(pool), options, foreground))
    except HirselError as error:
        if foreground:
            print(f"hirsel: {error}", file=sys.stderr, flush=True)
        else:
            print(json.dumps([error.code, str(error)]), flush=True)
        return error.exit_status
    return 0


if __name__ == "__main__":
    named, fields, in_foreground = json.loads(sys.argv[1])
    os._exit(main(named, Options(*fields), in_foreground))  # a thread may still be waiting for the pool
