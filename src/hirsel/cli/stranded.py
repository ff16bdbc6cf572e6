"""This module ends what a home still runs when its controller cannot, as when the store is damaged."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import socket
import sys
import time
from typing import Any

import psutil

from hirsel.client.endpoints import SocketEndpoint
from hirsel.client.http import ask
from hirsel.home.layout import API_SOCKET, NODE_SOCKET, Home, default_home
from hirsel.home.processes import DAEMON, KEEPER, OwnProcess, own_processes
from hirsel.model.errors import Conflict, HirselError
from hirsel.model.text import counted
from hirsel.model.units import parse_duration

_DAEMON_TIMEOUT = 20.0


def stranded(home: Home) -> list[OwnProcess]:
    """Return the home's daemons and keepers, under this host's name or an earlier one."""
    path, is_default = os.path.realpath(home.path), home.path == default_home(_without_home()).path
    return [
        each
        for each in own_processes()
        if os.path.realpath(each.home) == path or (is_default and _was_default(each.home, home))
    ]


def _without_home() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "HIRSEL_HOME"}


def _was_default(other: str, home: Home) -> bool:
    """Say whether `other` was the default home before the host, whose name it bears, was renamed."""
    parent, name = os.path.split(other)
    return parent == os.path.dirname(home.path) and os.path.isdir(os.path.join(other, "hosts", name))


def bring_down_stranded(home: Home, request: dict[str, Any]) -> dict[str, Any] | None:
    """Do as `hirsel down` asks, with no lock or store to go by. Return `None` if nothing was running."""
    found = stranded(home)
    answer = _ask_daemons([each for each in found if each.module == DAEMON], request)
    if request.get("keep_jobs"):
        return answer
    keepers = _alive([each.pid for each in found if each.module == KEEPER])
    daemons = _alive([each.pid for each in found if each.module == DAEMON])
    ranks = [rank for keeper in keepers for rank in _children(keeper)]
    if ranks and not request.get("force"):
        raise Conflict(
            f"jobs of {home.path} still run here, as {counted(len(ranks), 'process tree')}\n"
            "--force ends them, and `hirsel up` takes them in again if it can."
        )
    _send(daemons, signal.SIGTERM)
    _send(_wait_for(daemons, _DAEMON_TIMEOUT), signal.SIGKILL)
    _send(keepers, signal.SIGTERM)  # each gives its ranks their grace times, and exits after them
    _send(keepers, signal.SIGCONT)
    grace = request.get("grace")
    left = _wait_for(keepers, None if grace is None else parse_duration(grace, "--grace"))
    while left:
        _send([each for keeper in left for each in _children(keeper, recursive=True)], signal.SIGKILL)
        left = _wait_for(left, 0.2)
    return answer or ({"ended": len(ranks)} if ranks or daemons else None)


def _ask_daemons(daemons: list[OwnProcess], request: dict[str, Any]) -> dict[str, Any] | None:
    """Let a daemon that can still be reached stop by itself, so that its jobs are properly cancelled."""
    for daemon in daemons:
        for name in (API_SOCKET, NODE_SOCKET):
            for path in glob.glob(f"{glob.escape(daemon.home)}/hosts/*/run/{name}"):
                endpoint = SocketEndpoint(os.path.realpath(path))
                try:
                    if _server_of(endpoint) == daemon.pid:
                        answer: dict[str, Any] = ask(endpoint, "POST", "/v1/down", request, None)
                        _wait_for(_alive([daemon.pid]), _DAEMON_TIMEOUT)
                        return answer
                except Conflict:
                    raise
                except HirselError:
                    continue
    return None


def _server_of(endpoint: SocketEndpoint) -> int:
    with endpoint.open() as connection:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[:4], sys.byteorder)


def _alive(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return list(filter(_runs, found))


def _runs(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _children(process: psutil.Process, recursive: bool = False) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive)
    return []


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _wait_for(processes: list[psutil.Process], timeout: float | None) -> list[psutil.Process]:
    """Return those that still run when the time is up."""
    began = time.monotonic()
    while (left := list(filter(_runs, processes))) and (
        timeout is None or time.monotonic() - began < timeout
    ):
        time.sleep(0.02)
    return left
