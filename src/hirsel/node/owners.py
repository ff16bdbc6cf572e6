"""Says whose each process on a card is: which user's, and which rank's."""

from __future__ import annotations

import psutil
from msgspec.structs import replace

from hirsel.model.cards import GpuProcess, Survey
from hirsel.model.text import printable
from hirsel.node.probe.visibility import is_namesake


class Owners:
    def __init__(self) -> None:
        self._last: dict[int, GpuProcess] = {}

    def fill_in(self, survey: Survey, ranks: dict[int, tuple[int, int]]) -> Survey:
        """`ranks` has the ticket and rank of each pid that the keeper knows as its own."""
        pids = {process.pid for card in survey.cards for process in card.processes}
        found = {pid: owner for pid in pids if (owner := _look_up(pid, ranks.get(pid)))}
        # The driver may list a process for a while after its end. It is then still whose it was.
        ended = {pid: owner for pid, owner in self._last.items() if pid in pids}
        known = self._last = ended | found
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
            if process.status() == psutil.STATUS_ZOMBIE or is_namesake(pid):
                return None
            user, command = printable(process.username()), printable(process.name())
    except (psutil.Error, OSError, ValueError):
        return None
    ticket, number = rank or (None, None)
    return GpuProcess(pid=pid, user=user, command=command, ticket=ticket, rank=number)
