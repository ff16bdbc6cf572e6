"""This module gathers what the keeper looks for in running ranks: trouble, progress and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hirsel.model import messages as m
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.mpi.detection import MpiDetector
from hirsel.node.keeper.mpi.init_watch import check_init_waits
from hirsel.node.keeper.mpi.worlds import Worlds
from hirsel.node.keeper.progress import ProgressWatch, read_final_progress
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.rendezvous import RendezvousWatch
from hirsel.node.keeper.results import ResultsWatch, results_so_far
from hirsel.node.keeper.supervisor import Supervisor


class Watches:
    """This class runs every watch on the ranks, and reports what each finds."""

    def __init__(
        self, supervisor: Supervisor, driver: Driver, worlds: Worlds, report: Callable[[m.Report], None]
    ) -> None:
        self._supervisor, self._worlds, self._report = supervisor, worlds, report
        self._mpi_detector, self._rendezvous = MpiDetector(worlds, driver), RendezvousWatch(driver)
        self._progress, self._results = ProgressWatch(supervisor), ResultsWatch()

    def so_far(self) -> list[m.Report]:
        """Return what a new agent must be told of the ranks that run."""
        running = self._supervisor.running
        return [
            *(m.Warned(rank.key[0], rank.warning) for rank in running if rank.warning is not None),
            *(m.Progressed(rank.key[0], rank.progress) for rank in running if rank.progress),
            *results_so_far(running),
        ]

    def gang_started(self, first: Rank, port: int, argv: Sequence[bytes]) -> None:
        """Begin to look at whether the ranks of a gang meet, on this port or through MPI."""
        self._rendezvous.watch(first, port)
        for warning in self._mpi_detector.watch(first, argv):
            self._report(warning)

    def rank_ended(self, rank: Rank) -> None:
        self._rendezvous.rank_ended(rank)
        read_final_progress(rank)

    def next_deadline(self) -> float:
        return min(
            self._mpi_detector.next_deadline(),
            self._rendezvous.next_deadline(),
            self._progress.next_deadline(),
            self._results.next_deadline(),
        )

    def step(self) -> None:
        running = self._supervisor.running
        news: list[m.Report] = [
            *self._mpi_detector.step(running),
            *check_init_waits(self._worlds, self._supervisor),
            *self._rendezvous.step(running),
            *self._progress.step(),
            *self._results.step(running),
        ]
        for report in news:
            self._report(report)
