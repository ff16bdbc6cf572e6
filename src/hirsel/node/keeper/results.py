"""This module follows the file that each rank's HIRSEL_RESULTS names, which exists only once it reports."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence

from hirsel.model.messages import Measured, Results
from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.protocol import clock

_POLL_INTERVAL = 1.0


class ResultsWatch:
    """This class polls the ranks' files of results. Only the last value of each name leaves the node."""

    def __init__(self) -> None:
        self._look_at = math.inf

    def next_deadline(self) -> float:
        return self._look_at

    def step(self, running: Sequence[Rank]) -> list[Measured]:
        now, changed = clock(), list[Rank]()
        if self._look_at <= now:
            self._look_at = math.inf
            changed = [rank for rank in running if _read(rank, final=False)]
        if running and self._look_at == math.inf:
            self._look_at = now + _POLL_INTERVAL
        return results_so_far(changed) if changed else []


def results_so_far(ranks: Sequence[Rank]) -> list[Measured]:
    """Return the reports for these ranks, unless their controller is too old to know the message."""
    wanted = (rank for rank in ranks if rank.start.takes_results)
    return [Measured(*rank.key, rank.results.snapshot()) for rank in wanted if rank.results]


def final_results(rank: Rank) -> Results | None:
    """Read the rest of an ended rank's file, and delete it."""
    _read(rank, final=True)
    if rank.results is None:
        return None
    with contextlib.suppress(OSError):
        os.unlink(rank.results_file)
    return rank.results.snapshot()


def _read(rank: Rank, final: bool) -> bool:
    if rank.results is None:
        if not os.access(rank.results_file, os.F_OK):
            return False
        from hirsel.node.keeper.results_file import ResultsFile

        rank.results = ResultsFile(rank.results_file)
    return rank.results.read(final)
