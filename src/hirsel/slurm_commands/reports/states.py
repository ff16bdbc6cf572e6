"""These are Slurm's names for the states of a job, and for the causes that the pool gives."""

from __future__ import annotations

from collections.abc import Iterable

from hirsel.slurm_commands.errors import SlurmError

CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
"""A filter may name any of these, though no job of a pool is ever in most of them."""
UNFINISHED = frozenset({"PENDING", "RUNNING", "COMPLETING"})
MIN_JOB_AGE = 300
"""For so many seconds after its end, `squeue` and `scontrol` still know a job."""

# A job that ends by preemption is not PREEMPTED, since submitit and Snakemake would wait for it to return.
FAILURES: dict[str | None, str] = {
    "time_limit": "TIMEOUT",
    "out_of_memory": "OUT_OF_MEMORY",
    "fault": "NODE_FAIL",
    "preempted": "NODE_FAIL",
}
REASONS: dict[str | None, str] = {
    "held": "JobHeldUser",
    "held_by_admin": "JobHeldAdmin",
    "dependency": "Dependency",
    "begin": "BeginTime",
    "reservation": "Reservation",
    "max_parallel": "JobArrayTaskLimit",
    "quota": "AssociationResourceLimit",
    "capacity": "Resources",
    "turn": "Priority",
    "time_limit": "TimeLimit",
    "out_of_memory": "OutOfMemory",
    "fault": "NodeDown",
    "preempted": "Preempted",
    "not_started": "JobLaunchFailure",
}


def parse_states(words: Iterable[str]) -> set[str]:
    """Return the full names of states that are written in either form and any case, or as `all`."""
    names, found = {code: name for name, code in CODES.items()}, set[str]()
    for word in words:
        name = names.get(word.upper(), word.upper())
        if name not in CODES and name != "ALL":
            raise SlurmError(
                f"Invalid job state specified: {word}\nValid job states include: {','.join(CODES)}"
            )
        found.update(CODES if name == "ALL" else [name])
    return found
