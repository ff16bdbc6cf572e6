"""A timeline records which spans of the pool's past the uptime measured, and which it did not."""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec import Struct

TOLERANCE = 1.0
"""Two readings of the time of day that differ by no more seconds than this are taken to agree."""
_MOST_GAPS = 256


class ClockStep(NamedTuple):
    """A change of the pool's clock. The times that it gave from `since` on move with it."""

    seconds: float
    since: float = -math.inf

    def moved(self, at: float) -> float:
        return at + self.seconds if at >= self.since else at


class Timeline(Struct, omit_defaults=True):
    """The pool's time as it was last stored, and the gaps in its measurement."""

    at: float
    boot: str = ""
    uptime: float = 0.0
    """The machine's uptime at `at`, in that boot."""
    gaps: list[tuple[float, float]] = []
    """The start and end of each span that no uptime covers, as across a reboot. The oldest is first."""

    def resume(self, boot: str, uptime: float, time_of_day: float) -> float:
        """Return the time from which a new controller carries on."""
        if boot and boot == self.boot and uptime >= self.uptime:
            return self.at + uptime - self.uptime
        if time_of_day <= self.at:
            return self.at
        gaps = self.gaps
        gaps.append((self.at, time_of_day))
        if len(gaps) > _MOST_GAPS:  # the two that are closest together become one
            at = min(range(_MOST_GAPS), key=lambda at: gaps[at + 1][0] - gaps[at][1])
            gaps[at : at + 2] = [(gaps[at][0], gaps[at + 1][1])]
        return time_of_day

    def correction(self, seconds: float) -> ClockStep | None:
        """Return the step, if a clock that goes back so far only shows the last gap to have been shorter."""
        start, end = self.gaps[-1] if self.gaps else (0.0, -math.inf)
        return ClockStep(seconds, end) if 0 < -seconds <= end - start + TOLERANCE else None

    def take(self, step: ClockStep) -> None:
        self.gaps = [(min(step.moved(start), step.moved(end)), step.moved(end)) for start, end in self.gaps]

    def ago(self, now: float, seconds: float) -> float:
        """Return the time since which so many seconds have been measured."""
        for start, end in reversed(self.gaps):
            if now - end > seconds:
                break
            now, seconds = start, seconds - max(0.0, now - end)
        return now - seconds
