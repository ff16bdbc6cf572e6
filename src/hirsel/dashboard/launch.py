"""This module starts and stops a user's dashboard. If starts race, one wins and the rest use it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from typing import Any

from hirsel.dashboard.paths import Options, Place
from hirsel.home.files import lock_holder, read_json
from hirsel.model.errors import HirselError, error_for

_START_TIMEOUT = 60.0


def command(pool: str | None, options: Options, foreground: bool) -> list[str]:
    return [sys.executable, "-P", "-m", "hirsel.dashboard", json.dumps([pool, options, foreground])]


def running(place: Place) -> dict[str, Any] | None:
    """Return the running dashboard's record once it is ready, or `None` if none runs."""
    deadline = time.monotonic() + _START_TIMEOUT
    while pid := lock_holder(place.lock):
        if (record := read_json(place.record)) and record.get("pid") == pid:
            return record
        if time.monotonic() > deadline:
            raise HirselError(f"the dashboard's process {pid} does not answer; see {place.log}")
        time.sleep(0.02)
    return None


def start(place: Place, pool: str | None, options: Options) -> dict[str, Any]:
    import subprocess

    done = subprocess.run(
        command(pool, options, False), stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
    )
    if record := running(place):
        return record
    if done.stdout.startswith(b'["'):
        raise error_for(*json.loads(done.stdout))
    raise HirselError(f"the dashboard did not start\n{done.stderr.decode(errors='replace')[-2000:]}".strip())


def stop(place: Place) -> bool:
    """Stop the dashboard, and return whether one was running."""
    if not (pid := lock_holder(place.lock)):
        return False
    deadline = time.monotonic() + 5
    while lock_holder(place.lock) == pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
        time.sleep(0.02)
    return True
