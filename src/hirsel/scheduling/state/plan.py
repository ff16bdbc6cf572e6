"""The result of a scheduling pass: the backfill holds, and why each blocked job waits."""

from __future__ import annotations

from dataclasses import dataclass, field

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job
from hirsel.scheduling.resources.allocation import JobAllocation


@dataclass(slots=True)
class Plan:
    """A pass builds a plan, and nothing changes it afterwards. The next pass replaces it.

    A queued job that it names in neither `quota_blocked` nor `cap_blocked` waits for capacity.
    """

    holds: list[JobAllocation] = field(default_factory=list)
    """In queue order. The first is for the head of the queue, which yields to no later job, however short."""
    capped: dict[str | None, Job] = field(default_factory=dict)
    """By offering, the first job that waits for its cap. What is left of the cap is kept for that job."""
    cap_blocked: dict[tuple[str, ResourceRequest], Job] = field(default_factory=dict)
    """By user and request, the job in `capped` that such jobs wait behind."""
    quota_blocked: dict[tuple[str, ResourceRequest], str] = field(default_factory=dict)
    """By user and request, the part of the quota that such jobs wait for, unless they are preemptible."""

    @property
    def head_job(self) -> int | None:
        return self.holds[0].job if self.holds else None
