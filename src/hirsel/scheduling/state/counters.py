"""These counters feed the metrics. None of them is stored."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

WAIT_BOUNDS = (1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 4 * 3600.0, 12 * 3600.0, 86400.0, 7 * 86400.0)


@dataclass(slots=True)
class Totals:
    """Counts of what has happened since the controller started."""

    attempts: Counter[str] = field(default_factory=Counter)
    """The attempts that have ended, by outcome."""
    jobs: Counter[str] = field(default_factory=Counter)
    """The jobs that have ended, by outcome."""
    checkpoints: int = 0
    waits: list[int] = field(default_factory=lambda: [0] * (len(WAIT_BOUNDS) + 1))
    """How many jobs started within each bound, and not within the one before."""
    waited: float = 0.0

    def started_after(self, seconds: float) -> None:
        self.waits[bisect_left(WAIT_BOUNDS, seconds)] += 1
        self.waited += seconds
