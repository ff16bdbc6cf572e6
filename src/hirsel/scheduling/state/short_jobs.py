"""Runs of separate jobs that are alike and very short, which may then share places as an array's tasks do."""

from __future__ import annotations

from dataclasses import dataclass, field

from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Job

SHORT = 0.03
PROOF = 8
"""So many in a row must have been short, since one that is not lets later jobs pass those behind it."""
_MOST_KEPT = 256


@dataclass(slots=True)
class Streak:
    length: int = 0
    pace: float = 0.0
    """How long the last of them took."""
    grants: set[int] = field(default_factory=set)
    """Those opened for its jobs. Some may have closed."""


class ShortJobHistory:
    """Jobs are alike if their user, name and options are. Nothing here is stored."""

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, JobSpec], Streak] = {}

    def proven(self, job: Job) -> Streak | None:
        streak = self._streaks.get((job.user, job.spec)) if _may_share(job.spec) else None
        return streak if streak and streak.length >= PROOF else None

    def note_end(self, job: Job, seconds: float, grant: int, closed: bool) -> None:
        if seconds > SHORT:
            self.end(job)
        elif _may_share(job.spec):
            if len(self._streaks) >= _MOST_KEPT:
                self._streaks.clear()
            streak = self._streaks.setdefault((job.user, job.spec), Streak())
            streak.length, streak.pace = streak.length + 1, seconds
            if closed:
                streak.grants.discard(grant)

    def end(self, job: Job) -> None:
        if _may_share(job.spec):
            self._streaks.pop((job.user, job.spec), None)


def _may_share(spec: JobSpec) -> bool:
    return spec.array is None and spec.requeue and not (spec.attached or spec.stdin)
