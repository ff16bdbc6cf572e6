"""An unknown attempt is one that a node reports and the store has no record of, as after a restore."""

from __future__ import annotations

from dataclasses import dataclass, field

from hirsel.model.messages import Ended, Ordered, Started
from hirsel.scheduling.resources.allocation import JobAllocation


@dataclass(slots=True)
class UnknownAttempt:
    """One node's part of such an attempt."""

    ticket: int
    order: Ordered | None = None
    """It is `None` if neither the node's agent nor its keeper can say what the attempt is."""
    index: int = 0
    number: int = 1
    of_open_job: bool = False
    """The store has its job, unfinished, and not just another of that id."""
    live: bool = False
    """The keeper runs it, or holds it ready to run."""
    started: dict[int, Started] = field(default_factory=dict)
    ended: dict[int, Ended] = field(default_factory=dict)
    allocation: JobAllocation | None = None
    """What is held for it. A live attempt without one holds its whole node."""

    @property
    def name(self) -> str:
        if self.order is None:
            return f"attempt {self.ticket}"
        return f"{self.order.job}.{self.index}" if self.order.array else str(self.order.job)

    @property
    def ran(self) -> bool:
        """Say whether this part got further than its order. Other parts of its gang may have."""
        return self.live or bool(self.started or self.ended)

    @property
    def running(self) -> list[Started]:
        return [report for rank, report in self.started.items() if rank not in self.ended]

    def note(self, report: Started | Ended) -> None:
        if isinstance(report, Started):
            self.started[report.rank] = report
        else:
            self.ended[report.rank] = report
