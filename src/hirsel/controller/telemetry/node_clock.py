"""This module moves the times in a node's reports to the pool's clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from hirsel.model import messages as m
from hirsel.model.records import Progress
from hirsel.model.timeline import TOLERANCE

_LONGEST_DELAY = 60.0
"""A link is dropped before a bulletin is this late, so a greater lag means that a clock has jumped."""


class NodeClock:
    """The offset of one node's time of day. The smallest recent lag is nearest to the true offset."""

    def __init__(self, now: Callable[[], float], local: bool) -> None:
        self._now, self._local = now, local
        self._lags: deque[float] = deque(maxlen=16)
        self._offset = self._heard_at = 0.0
        self._booted_at: float | None = None

    def hear(self, bulletin: m.Bulletin) -> None:
        self._heard_at = self._now()
        lag = self._heard_at - bulletin.sent_at
        if lag - self._offset > _LONGEST_DELAY or self._jump_since(bulletin.booted_at):
            self._lags.clear()
        self._lags.append(lag)
        self._booted_at, offset = bulletin.booted_at, min(self._lags)
        self._offset = 0.0 if self._local and abs(offset) <= TOLERANCE else offset

    def in_our_time(self, report: m.Report) -> m.Report:
        """Convert a report of the bulletin that was last heard."""
        if isinstance(report, m.Started) and (at := self._convert(report.at, report.booted_at)) != report.at:
            return replace(report, at=at)
        if isinstance(report, m.Ended):
            exit, at = report.exit, self._convert(report.exit.at, report.booted_at)
            if at != exit.at:
                progress = exit.progress and self._progress(exit.progress, report.booted_at)
                return replace(report, exit=replace(exit, at=at, progress=progress))
        if isinstance(report, m.Progressed):
            return replace(report, progress=self._progress(report.progress, None))
        return report

    def _progress(self, progress: Progress, booted_at: float | None) -> Progress:
        return replace(progress, saved_at=progress.saved_at and self._convert(progress.saved_at, booted_at))

    def _convert(self, at: float, booted_at: float | None) -> float:
        return min(at + self._jump_since(booted_at) + self._offset, self._heard_at)

    def _jump_since(self, booted_at: float | None) -> float:
        """Return how far the node's clock has jumped between another stamp and its latest bulletin."""
        if booted_at is None or self._booted_at is None or abs(self._booted_at - booted_at) <= TOLERANCE:
            return 0.0
        return self._booted_at - booted_at
