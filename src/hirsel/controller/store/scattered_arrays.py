"""This module spares the store from writing a job's many runs of indices again for each of its tasks.

Tasks are given out lowest first, and each has a row of its own from then on. So a job's counts, and how far
`Job.fresh` has been used up, follow from those rows. While nothing else changes, the record of an open job
with many runs is left as it is, and whoever reads it catches up from the rows.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import msgpack
from msgspec.structs import replace

from hirsel.model.jobs.array_indices import count, without_first
from hirsel.model.records import Job

_FEW_RUNS = 64
"""A record with no more runs than this is cheap enough to write every time."""


def may_lag(job: Job) -> bool:
    """Say whether the job's stored record may be behind the rows of its tasks."""
    return job.ended_at is None and len(job.spec.array or ()) > _FEW_RUNS


def summary(job: Job) -> bytes | None:
    """Encode all that can change in a record which may lag, except for what `catch_up` restores."""
    if not may_lag(job):
        return None
    spec = replace(job.spec, array=None)
    return msgpack.encode(replace(job, spec=spec, fresh=[], succeeded=0, failed=0, cancelled=0))


def catch_up(job: Job, tasks: Mapping[str, int]) -> None:
    """Bring a stored record up to date. `tasks` counts the rows of its tasks by state."""
    skipped = count(job.skipped)
    given_out = job.size - count(job.fresh) - skipped
    job.fresh = without_first(job.fresh, sum(tasks.values()) - given_out)
    job.succeeded, job.failed = tasks.get("succeeded", 0), tasks.get("failed", 0)
    job.cancelled = tasks.get("cancelled", 0) + skipped
