"""The controller keeps each card's readings for an hour and a day, for the dashboard's charts."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from typing import Any

from hirsel.controller.telemetry.history_file import HistoryFile, Row
from hirsel.controller.telemetry.history_points import SERIES, SPANS, Readings, merged, point_of, series_of
from hirsel.model.gpus.cards import Card
from hirsel.scheduling.state.pool_state import PoolView

_STEP = SPANS["hour"][0]
_readings_of = attrgetter(*(name if name == "leased_bytes" else f"card.{name}" for name in SERIES))


class History:
    """It gathers one step's readings in memory. A thread stores and reads the rest, in order."""

    def __init__(self, path: str) -> None:
        self._file, self._thread = HistoryFile(path), ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._at = 0.0
        self._readings: dict[str, defaultdict[str, Readings]] = {}
        """By node and card, the readings of the step that `_at` is in."""
        self._sampled: dict[str, object] = {}
        """By node, the accounts that were last sampled in this step. A node makes new ones for any change."""
        self._heard: set[str] = set()
        """The nodes of the latest sample."""
        self._resumed: set[str] = set()
        """The nodes whose readings began again in this step."""

    def sample(self, state: PoolView) -> None:
        """Take each card's latest reading. Do so more often than nodes send them, or a peak is missed."""
        if state.now // _STEP != self._at // _STEP:
            if self._readings and (self._storing is None or self._storing.done()):  # or the disk hangs
                self._store()
            self._readings, self._sampled, self._resumed = {}, {}, set()
        self._at = state.now
        nodes = [node for node in state.members() if node.keeper and node.record.cards]
        before, self._heard = self._heard, {node.id for node in nodes}
        self._resumed |= self._heard - before
        for node in nodes:
            if (accounts := node.accounts()) is self._sampled.get(node.id):
                continue
            self._sampled[node.id] = accounts
            cards = self._readings.setdefault(node.id, defaultdict(list))
            for account in accounts:
                cards[account.card.uuid].extend(_readings_of(account))

    async def of(self, node: str, cards: Sequence[Card], span: str, now: float) -> dict[str, Any]:
        """Return a node's history, oldest first, ending with the step that `now` is in."""
        step, length = SPANS[span]
        slots = range(int(now // step) - length + 1, int(now // step) + 1)
        slot, latest = int(self._at // step), self._row(node)
        rows = await asyncio.wrap_future(self._thread.submit(self._file.read, node, step, slots))
        if latest[0] and slot in slots:
            stored, resumed = rows.get(slot, ({}, False))
            rows[slot] = merged(stored, latest[0]), resumed or latest[1]
        points = [rows[slot][0] if slot in rows else {} for slot in slots]
        return {
            "start": float(slots[0] * step),
            "step": step,
            "cards": [{"uuid": x.uuid, "index": x.index} | series_of(points, x.uuid) for x in cards],
            "breaks": [slot - slots[0] for slot in sorted(rows)[1:] if rows[slot][1]],
            "problem": self._file.problem,
        }

    def close(self, store: bool = True) -> None:
        """Close the file, having stored the step that is under way."""
        if store and self._readings:
            self._store()
        self._thread.submit(self._file.close)
        self._thread.shutdown()

    def _row(self, node: str) -> Row:
        return point_of(self._readings.get(node, {})), node in self._resumed

    def _store(self) -> None:
        """Hand the step's readings to the thread. They must not be changed afterwards."""
        self._storing = self._thread.submit(self._add, self._at, self._readings, self._resumed)

    def _add(self, at: float, readings: Mapping[str, Mapping[str, Readings]], resumed: set[str]) -> None:
        self._file.add(at, {node: (point_of(cards), node in resumed) for node, cards in readings.items()})
