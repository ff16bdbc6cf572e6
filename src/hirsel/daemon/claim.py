"""A home has one controller, whichever machines can see it."""

from __future__ import annotations

import os

from hirsel.home.files import read_json, try_lock, write_json
from hirsel.home.layout import Home
from hirsel.model.errors import Conflict


class Claim:
    def __init__(self, home: Home, take_over: bool) -> None:
        self._home = home
        locked = try_lock(home.controller_lock) is not None
        record = read_json(home.controller_record) or {}
        host = record.get("host", home.hostname)
        if not locked:
            where = "another machine" if host == home.hostname else host
            raise Conflict(
                f"the pool in {home.path} already runs on {where}; to add this machine, `hirsel join`"
            )
        # Some mounts keep locks to themselves, so a free lock alone does not prove the other gone.
        if host != home.hostname and record.get("state") != "down" and not take_over:
            raise Conflict(
                f"the pool in {home.path} was not brought down on {host}, and may still run jobs there\n"
                f"Start it on {host}. If that machine is off or renamed, use `hirsel up --take-over`."
            )

    def record(self, state: str, addresses: list[str]) -> None:
        """`running`; `stopped`, with jobs left to run on; or `down`."""
        home = self._home
        record = {"host": home.hostname, "pid": os.getpid(), "state": state, "addresses": addresses}
        write_json(home.controller_record, record)
