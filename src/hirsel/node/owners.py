"""Says whose each process on a card is: which user's, and which rank's."""

from __future__ import annotations

import os

import psutil
from msgspec.structs import replace

from hirsel.model.cards import GpuProcess, Survey
from hirsel.model.text import printable

_FIRST_PID_NAMESPACE = 0xEFFFFFFC


class Owners:
    def __init__(self) -> None:
        self._last: dict[int, GpuProcess] = {}

    def fill_in(self, survey: Survey, ranks: dict[int, tuple[int, int]]) -> Survey:
        """`ranks` has the ticket and rank of each pid that the keeper knows as its own."""
        pids = {process.pid for card in survey.cards for process in card.processes}
        found = {pid: owner for pid in pids if (owner := _look_up(pid, ranks.get(pid)))}
        # One that ended between the two looks is still whose it was, and not a stranger's.
        known, self._last = self._last | found, found
        cards = tuple(
            replace(
                card,
                processes=tuple(
                    replace(
                        seen, user=owner.user, command=owner.command, ticket=owner.ticket, rank=owner.rank
                    )
                    if (owner := known.get(seen.pid))
                    else seen
                    for seen in card.processes
                ),
            )
            for card in survey.cards
        )
        return replace(survey, cards=cards)


def _look_up(pid: int, rank: tuple[int, int] | None) -> GpuProcess | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE or _is_namesake(pid):
                return None
            user, command = printable(process.username()), printable(process.name())
    except (psutil.Error, OSError, ValueError):
        return None
    ticket, number = rank or (None, None)
    return GpuProcess(pid=pid, user=user, command=command, ticket=ticket, rank=number)


def _is_namesake(pid: int) -> bool:
    """In a container the driver may give the host's pids, and one of ours may have the same number."""
    if not os.path.exists("/dev/nvidiactl") or os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE:
        return False
    folder = f"/proc/{pid}/fd"
    return not any(os.path.realpath(f"{folder}/{fd}").startswith("/dev/nvidia") for fd in os.listdir(folder))
