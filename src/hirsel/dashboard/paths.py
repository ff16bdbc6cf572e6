"""This module holds a dashboard's options, and the paths of its lock, its link and its certificate."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from hirsel.client.location import Location


class Options(NamedTuple):
    """The options that a dashboard was started with."""

    host: str
    port: int
    tls: bool
    url: str | None = None
    """This is the address at which a proxy shows the dashboard."""
    certificate: str | None = None
    private_key: str | None = None


class Place:
    """The paths of a dashboard's files. Each user, machine and pool has its own."""

    def __init__(self, location: Location) -> None:
        if location.home and not location.token:
            self.folder = os.path.join(location.home.host, "dashboard")
        else:
            state = os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
            pool = os.fsencode(f"{os.uname().nodename} {location.spelled()} {location.token}")
            self.folder = os.path.join(state, "hirsel", "dashboards", hashlib.sha256(pool).hexdigest()[:16])
        self.lock = os.path.join(self.folder, "lock")
        self.record = os.path.join(self.folder, "record.json")
        self.certificate = os.path.join(self.folder, "certificate.pem")
        self.log = os.path.join(self.folder, "log")
