"""This module chooses the time between readings of the cards. It does no I/O and reads no clock."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hirsel.model.gpus.cards import DISPLAY_PERCENT, Card

_SHORT_INTERVAL = 0.25
_HURRY_SECONDS = 4.0
"""This outlasts the time for which the controller watches a card before it calls it idle."""


class Pacing:
    """Readings come faster for a few seconds after a change that may soon leave a card free."""

    def __init__(self, interval: float, tolerance: int) -> None:
        self._interval, self._tolerance = interval, max(tolerance, 1)
        self._hurry_until = -math.inf
        self._last: dict[str, tuple[int, int | None]] = {}

    def interval(self, now: float) -> float:
        return min(self._interval, _SHORT_INTERVAL) if now < self._hurry_until else self._interval

    def hurry(self, now: float) -> None:
        self._hurry_until = now + _HURRY_SECONDS

    def observe(self, cards: Sequence[Card], now: float) -> None:
        """Hurry if memory that no computing process holds has changed, or its card has calmed down."""
        last, self._last = self._last, {}
        for card in cards:
            if any(not each.graphics and not each.also_graphics for each in card.processes):
                continue
            used, utilization = self._last[card.uuid] = card.used_bytes or 0, card.utilization
            used_before, utilization_before = last.get(card.uuid, (0, None))
            if (utilization or 0) > DISPLAY_PERCENT:  # or unlisted work would keep the readings fast for good
                continue
            calmer = (utilization_before or 0) - (utilization or 0) >= 10
            if used > self._tolerance and (calmer or abs(used - used_before) > self._tolerance):
                self.hurry(now)
