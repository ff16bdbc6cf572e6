"""These are the reports that a Checkpointer gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict, cast


@dataclass(frozen=True)
class Resumed:
    """This describes a resume. It is the same on every rank, but for `path`, `seconds` and `bytes_read`."""

    step: int
    ranks: int
    """This many ranks saved the checkpoint."""
    path: str
    skipped: tuple[str, ...]
    """These say why each newer checkpoint was passed over, and which disks could not be listed."""
    repaired: tuple[str, ...]
    """These say what was wrong with each file for which a copy was read."""
    seconds: float
    bytes_read: int


class Stats(TypedDict):
    """These are a rank's figures since its Checkpointer was made. One that does not exist yet is `None`."""

    saves: int
    failures: int
    last_error: str | None
    committed_step: int | None
    shard_bytes: int | None
    stall_seconds: float
    last_stall_seconds: float | None
    save_seconds: float
    last_save_seconds: float | None
    resumed_step: int | None
    resume_seconds: float | None
    bytes_read: int | None


def no_stats() -> Stats:
    totals = {"saves": 0, "failures": 0, "stall_seconds": 0.0, "save_seconds": 0.0}
    return cast(Stats, dict.fromkeys(Stats.__annotations__) | totals)
