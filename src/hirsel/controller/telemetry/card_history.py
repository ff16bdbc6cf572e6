"""The controller keeps each card's readings for an hour and a day. That is 13 KiB a card, and not stored."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from hirsel.scheduling.state.pool_state import PoolView

SERIES = ("utilization", "used_bytes", "leased_bytes", "temperature_celsius", "power_watts")
SPANS = {"hour": (10, 360), "day": (300, 288)}
"""The seconds that a point stands for, and the number of points."""

Readings = Sequence[float | None]


class Ring:
    """The mean of each series in each of the latest steps. A step with no reading is `None`."""

    def __init__(self, step: int, length: int) -> None:
        self._step, self._length = step, length
        self._series = [array("f", [math.nan]) * length for _ in SERIES]
        self._counts = [0] * len(SERIES)
        self._latest: int | None = None

    def add(self, now: float, readings: Readings) -> None:
        slot = int(now // self._step)
        if slot != self._latest:
            if self._latest is not None:  # a clock that was set back leaves nothing that can be placed
                passed = slot - self._latest if slot > self._latest else self._length
                for stale in range(slot - min(passed, self._length) + 1, slot + 1):
                    for values in self._series:
                        values[stale % self._length] = math.nan
            self._latest, self._counts = slot, [0] * len(SERIES)
        at = slot % self._length
        for number, (values, reading) in enumerate(zip(self._series, readings, strict=True)):
            if reading is not None:
                count = self._counts[number] = self._counts[number] + 1
                values[at] = reading if count == 1 else values[at] + (reading - values[at]) / count

    def until(self, now: float) -> dict[str, list[float | None]]:
        """Return each series, oldest first, ending with the step that `now` is in."""
        end, latest = int(now // self._step), self._latest or 0
        slots = range(end - self._length + 1, end + 1)
        places = [slot % self._length if latest - self._length < slot <= latest else None for slot in slots]
        return {
            name: [None if at is None or math.isnan(values[at]) else round(values[at], 1) for at in places]
            for name, values in zip(SERIES, self._series, strict=True)
        }


class History:
    """The recent readings of every card, for the dashboard's charts."""

    def __init__(self) -> None:
        self._cards: dict[tuple[str, str], dict[str, Ring]] = {}
        self._sampled: int | None = None

    def sample(self, state: PoolView) -> None:
        """Take each card's latest reading, once a step. Cards that have left the pool are forgotten."""
        if (slot := int(state.now // SPANS["hour"][0])) == self._sampled:
            return
        self._sampled, before, self._cards = slot, self._cards, {}
        for node in state.members():
            for account in node.accounts():
                card, key = account.card, (node.id, account.card.uuid)
                rings = before.get(key) or {name: Ring(*span) for name, span in SPANS.items()}
                self._cards[key] = rings
                readings = [getattr(account if name == "leased_bytes" else card, name) for name in SERIES]
                for ring in rings.values() if node.keeper else ():
                    ring.add(state.now, readings)

    def of(self, node: str, card: str, span: str, now: float) -> dict[str, list[float | None]]:
        rings = self._cards.get((node, card))
        return (rings[span] if rings else Ring(*SPANS[span])).until(now)
