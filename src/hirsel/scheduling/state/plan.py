"""The result of a scheduling pass: the backfill holds, and why each blocked job waits."""

from __future__ import annotations

from dataclasses import dataclass, field

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.state.queue import JobClass, Position, class_of, family_of, position_of


@dataclass(slots=True)
class Plan:
    """A pass builds a plan, and nothing changes it afterwards. The next pass replaces it.

    A queued job that neither `quota_blocked` nor `blocker_of` covers waits for capacity.
    """

    holds: list[JobAllocation] = field(default_factory=list)
    """In queue order. The first is for the head of the queue, which yields to no later job, however short."""
    capped: dict[str | None, Job] = field(default_factory=dict)
    """By offering, the first job that waits for its cap. What is left of the cap is kept for that job."""
    quota_blocked: dict[tuple[str, ResourceRequest], str] = field(default_factory=dict)
    """By user and request, the part of the quota that such jobs wait for, unless they are preemptible."""
    _blocked_from: dict[JobClass, tuple[Position, Job | str]] = field(default_factory=dict)

    @property
    def head_job(self) -> int | None:
        return self.holds[0].job if self.holds else None

    def block(self, job: Job, blocker: Job | str) -> None:
        """Note that a job and those behind it in its family wait for a quota, or behind one in `capped`."""
        if not self.blocker_of(job):
            self._blocked_from[family_of(class_of(job))] = position_of(job), blocker

    def blocker_of(self, job: Job) -> Job | str | None:
        """Return what `block` noted of a job. The head of the queue is behind no job of its family."""
        found = self._blocked_from.get(family_of(class_of(job))) if self._blocked_from else None
        return found[1] if found and found[0] <= position_of(job) and job.id != self.head_job else None
