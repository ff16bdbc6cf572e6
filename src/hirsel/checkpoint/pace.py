"""This module decides when to save, and how often the ranks vote. It has no clock and does no I/O."""

from __future__ import annotations

import datetime
import numbers

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted
from hirsel.model.units import parse_duration

VOTE_SECONDS = 0.05
LONGEST_STRIDE = 16
"""If steps suddenly slow down, this many may pass before a SIGTERM is noticed."""


class Pace:
    """This is the schedule of saves and votes.

    Each vote fixes the step of the next, so all ranks vote at the same steps.
    """

    def __init__(self, every: object, now: float) -> None:
        self._steps: int | None = None
        self._seconds: float | None = None
        if isinstance(every, str):
            self._seconds = parse_duration(every, "every")
        elif isinstance(every, datetime.timedelta):
            self._seconds = parse_duration(every.total_seconds(), "every")
        elif isinstance(every, numbers.Integral) and not isinstance(every, bool) and int(every) > 0:
            self._steps = int(every)
        elif every is not None:
            raise BadRequest(
                f"every is a duration such as '5m', a number of steps from 1, or None; not {quoted(every)}"
            )
        self._step = 0
        self._saved_at = self._voted_at = now
        self._stride = self._left = 1

    def restart(self, step: int, now: float) -> None:
        """Begin a new interval, after a save or a resume."""
        self._step, self._saved_at = step, now

    @property
    def is_by_clock(self) -> bool:
        """Say whether a save may fall on any step."""
        return self._seconds is not None

    def step_is_due(self, step: int) -> bool:
        return self._steps is not None and step // self._steps > self._step // self._steps

    def time_is_due(self, now: float) -> bool:
        return self._seconds is not None and now - self._saved_at >= self._seconds

    def vote_is_due(self) -> bool:
        """Count one step, and say whether to vote. Call this once after each step."""
        self._left -= 1
        return self._left <= 0

    def proposal(self, now: float) -> int:
        """Propose the steps until the next vote: 1 if they are slow, more if a vote would cost as much."""
        seconds_per_step = (now - self._voted_at) / max(self._stride - self._left, 1)
        return max(1, min(int(VOTE_SECONDS / max(seconds_per_step, 1e-9)), 2 * self._stride, LONGEST_STRIDE))

    def voted(self, stride: int, now: float) -> None:
        self._stride = self._left = stride
        self._voted_at = now
