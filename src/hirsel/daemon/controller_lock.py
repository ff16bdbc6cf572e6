"""This module ensures that a home has one controller, however many machines can see it."""

from __future__ import annotations

import os
import time
from typing import Any

from hirsel.home.files import read_json, try_lock, write_json
from hirsel.home.layout import Home
from hirsel.model.errors import Conflict
from hirsel.slurm.allocation import Allocation, job_state
from hirsel.slurm.record import is_ours, is_slurms, may_still_run

_OFFLINE_API_TIMEOUT = 20.0
_COMPLETING_SECONDS = 150.0


class ControllerLock:
    """The exclusive right to run a home's controller. Making one takes the lock, or raises `Conflict`."""

    def __init__(self, home: Home, take_over: bool, allocation: Allocation | None) -> None:
        self._home, self.allocation = home, allocation
        record = read_json(home.controller_record) or {}
        if is_slurms(record):
            self._take_over_slurm_pool(record, take_over)
            return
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

    def _take_over_slurm_pool(self, record: dict[str, Any], take_over: bool) -> None:
        """Take over from an earlier allocation, or from an earlier controller in this one."""
        home = self._home
        if self.allocation is None:
            raise Conflict(
                f"the pool in {home.path} is a Slurm pool, which starts only inside an allocation\n"
                "Put `hirsel up` in a batch script. Jobs can be submitted and read meanwhile."
            )
        deadline = time.monotonic() + _COMPLETING_SECONDS
        while not take_over and may_still_run(record):
            if is_ours(record) and record["host"] == home.hostname:
                break
            job = record["slurm"]["job"]
            if job_state(job) != "COMPLETING" or time.monotonic() > deadline:
                if not may_still_run(record):
                    break
                raise Conflict(
                    f"the pool in {home.path} runs on {record['host']}, in allocation {job}\n"
                    "A pool has one allocation at a time: chain them with sbatch --dependency=singleton."
                )
            time.sleep(2)
        deadline = time.monotonic() + _OFFLINE_API_TIMEOUT
        while try_lock(home.controller_lock) is None:
            if time.monotonic() > deadline:
                raise Conflict(f"the pool in {home.path} already runs in another allocation")
            time.sleep(0.01)

    def record(self, state: str, addresses: list[str]) -> None:
        """Record the state: `running`, `stopped` with jobs left to run on, or `down`."""
        home = self._home
        record = {"host": home.hostname, "pid": os.getpid(), "state": state, "addresses": addresses}
        if self.allocation:
            record["slurm"] = {"job": self.allocation.job, "run": self.allocation.run}
        write_json(home.controller_record, record)
