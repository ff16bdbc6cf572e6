"""This module follows the steps and checkpoints that each attempt's rank 0 reports, and notices a stall."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable

import msgspec

from hirsel.model.messages import Progressed
from hirsel.model.records import Progress, StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.reading import read_start
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock

_POLL_INTERVAL = 1.0
"""A rank writes its step no more often than this, and is looked at as often."""
_decode = msgspec.json.Decoder(Progress).decode


class ProgressWatch:
    """This class polls the ranks' progress files, and stops an attempt that has stalled."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._look_at = math.inf

    def next_deadline(self) -> float:
        return self._look_at

    def step(self) -> list[Progressed]:
        now, news = clock(), list[Progressed]()
        if self._look_at <= now:
            self._look_at = math.inf
            for rank in self._supervisor.running:
                if rank.progress_file:
                    news += self._look(rank, now)
        if self._look_at == math.inf and any(rank.progress_file for rank in self._supervisor.running):
            self._look_at = now + _POLL_INTERVAL
        return news

    def _look(self, rank: Rank, now: float) -> Iterable[Progressed]:
        before = rank.progress
        if (progress := _read(rank)) is None:
            return
        if progress != before:
            rank.progress, rank.advanced_at = progress, now
            yield Progressed(rank.key[0], progress)
        if rank.frozen_at is not None:
            rank.advanced_at = now
        limit = rank.start.stall_after
        if (
            limit
            and progress.step is not None
            and not rank.halt
            and now - rank.advanced_at > limit + _POLL_INTERVAL
        ):
            reason = f"it stalled for {format_duration(limit)}, at or after step {progress.step:,}"
            halt = StopRequest("stall", reason, min(rank.grace, limit))
            self._supervisor.stop(self._supervisor.of_ticket(rank.key[0]), halt)


def read_final_progress(rank: Rank) -> None:
    if rank.progress_file and (progress := _read(rank)):
        rank.progress = progress
        with contextlib.suppress(OSError):
            os.unlink(rank.progress_file)


def _read(rank: Rank) -> Progress | None:
    assert rank.progress_file
    if not os.access(rank.progress_file, os.F_OK):  # most ranks never write one, and this raises nothing
        return rank.progress
    try:
        return _decode(read_start(rank.progress_file, 1024))
    except msgspec.MsgspecError:
        return rank.progress
