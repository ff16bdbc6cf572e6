"""This module starts and stops a machine's daemon. If several starts race, one wins and the rest use it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

from hirsel.client.endpoints import SocketEndpoint
from hirsel.home.files import lock_holder
from hirsel.home.layout import API_SOCKET, NODE_SOCKET, Home
from hirsel.model.errors import HirselError, Unavailable, error_for

_DAEMON_TIMEOUT = 180.0


def daemon_command(home: Home, request: dict[str, Any]) -> list[str]:
    # With -P, a file in the user's folder cannot stand in for a module.
    return [sys.executable, "-P", "-m", "hirsel.daemon", home.path, json.dumps(request)]


def own_endpoint(home: Home) -> SocketEndpoint:
    return SocketEndpoint(home.socket(NODE_SOCKET if os.path.exists(home.membership) else API_SOCKET))


def is_running(home: Home) -> bool:
    """Say whether the daemon answers. First wait for one that is starting or stopping to finish."""
    deadline = time.monotonic() + _DAEMON_TIMEOUT
    while pid := lock_holder(home.daemon_lock):
        with contextlib.suppress(Unavailable):
            own_endpoint(home).open().close()
            return True
        if time.monotonic() > deadline:
            raise Unavailable(f"Hirsel's process {pid} does not answer; see {home.daemon_log}")
        time.sleep(0.02)
    return False


def launch(home: Home, request: dict[str, Any]) -> bool:
    """Wait until a daemon is ready, starting one if need be. Say whether this call started it."""
    import subprocess

    while not is_running(home):
        said = subprocess.run(
            daemon_command(home, request),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ).stdout.decode(errors="replace")
        try:
            outcome = json.loads(said.rpartition("\n")[2])
        except ValueError:
            raise HirselError(
                f"the pool did not start; see {home.daemon_log}\n{said[-2000:]}".strip()
            ) from None
        if "error" in outcome:
            raise error_for(outcome["error"], outcome["message"])
        if outcome.get("ready"):
            return True
    return False


def await_exit(home: Home, pid: int) -> None:
    deadline = time.monotonic() + _DAEMON_TIMEOUT
    while lock_holder(home.daemon_lock) == pid:
        if time.monotonic() > deadline:
            raise Unavailable(f"Hirsel's process {pid} does not stop; see {home.daemon_log}")
        time.sleep(0.01)
