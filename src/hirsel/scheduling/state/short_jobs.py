"""The scheduler remembers which separate jobs are very short, so that their like can be prefilled."""

from __future__ import annotations

from dataclasses import dataclass, field

from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Job
from hirsel.scheduling.resources.allocation import JobAllocation

SHORT_SECONDS = 0.03
SHORT_IN_A_ROW = 8
"""So many jobs in a row must have been short, since a long one lets later jobs pass those behind it."""
_MAX_KINDS = 256


@dataclass(slots=True)
class ShortJobs:
    """The latest jobs of one kind, all of which were short."""

    count: int = 0
    pace: float = 0.0
    """How many seconds the last of them took."""
    grants: set[JobAllocation] = field(default_factory=set)
    """The grants on which jobs of this kind run."""


class ShortJobHistory:
    """The short jobs of each kind. Jobs with the same user, name and options are one kind."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, JobSpec], ShortJobs] = {}

    def like(self, job: Job) -> ShortJobs | None:
        """Return the history of the job's kind, if it is long enough to prefill the job."""
        kind = self._kinds.get((job.user, job.spec)) if _may_share_a_grant(job.spec) else None
        return kind if kind and kind.count >= SHORT_IN_A_ROW else None

    def note_end(self, job: Job, seconds: float | None) -> None:
        """Note how long an attempt took, or with `None` that it never ran."""
        if not _may_share_a_grant(job.spec):
            return
        if seconds is None or seconds > SHORT_SECONDS:
            self._kinds.pop((job.user, job.spec), None)
            return
        if len(self._kinds) >= _MAX_KINDS:
            self._kinds.clear()
        kind = self._kinds.setdefault((job.user, job.spec), ShortJobs())
        kind.count, kind.pace = kind.count + 1, seconds
        kind.grants = {grant for grant in kind.grants if grant.tickets}


def _may_share_a_grant(spec: JobSpec) -> bool:
    return spec.array is None and spec.requeue and not (spec.attached or spec.stdin)
