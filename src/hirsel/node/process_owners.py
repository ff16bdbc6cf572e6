"""This module says whose each process on a card is: which user's, and which rank's."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from hirsel.model.gpus.cards import Survey
from hirsel.model.text import printable
from hirsel.node.probe.visibility import is_namesake

_OUR_PID_NAMESPACE = re.compile(rb"^NSpid:\s+[0-9]+$", re.MULTILINE)
_CONTAINER_CGROUP = re.compile(rb"docker|containerd|libpod|kubepods")


class Owners:
    """This class adds to each process in a survey its user, its command and its rank."""

    def __init__(self) -> None:
        self._last: dict[int, dict[str, Any]] = {}

    def fill_in(self, survey: Survey, ranks: dict[int, tuple[int, int]]) -> Survey:
        """Return the survey with each process's owner.

        `ranks` has the ticket and rank of each pid that the keeper knows as its own.
        """
        pids = {process.pid for card in survey.cards for process in card.processes}
        # The driver may list a process for a while after its end. It is then still whose it was.
        known = self._last = {pid: _look_up(pid, ranks.get(pid)) or self._last.get(pid, {}) for pid in pids}
        cards = tuple(
            replace(card, processes=tuple(replace(seen, **known[seen.pid]) for seen in card.processes))
            for card in survey.cards
        )
        return replace(survey, cards=cards)


def _look_up(pid: int, rank: tuple[int, int] | None) -> dict[str, Any] | None:
    """Return the fields of a `GpuProcess` that say whose it is."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE or is_namesake(pid):
                return None
            user, command = printable(process.username()), printable(process.name())
            bystander = rank is None and process.uids().real not in (0, os.getuid()) and _is_uncontained(pid)
    except (psutil.Error, OSError, ValueError):
        return None
    ticket, number = rank or (None, None)
    return {"user": user, "command": command, "ticket": ticket, "rank": number, "bystander": bystander}


def _is_uncontained(pid: int) -> bool:
    """Say whether a process is surely in no container of its own, by two files that anyone may read."""
    try:
        status, cgroup = (Path(f"/proc/{pid}/{name}").read_bytes() for name in ("status", "cgroup"))
        moved = cgroup != Path("/proc/self/cgroup").read_bytes()
    except OSError:
        return False
    return bool(_OUR_PID_NAMESPACE.search(status)) and not (moved and _CONTAINER_CGROUP.search(cgroup))
