"""This module decides which of Slurm's variables a rank gets, on a node that is part of an allocation."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hirsel.model.messages import Start

_ALLOCATION_VARIABLES = re.compile(rb"SLURM_JOB_(?!GPUS|NAME)\w+|SLURMD_NODENAME")
_NOT_THE_JOBS = re.compile(rb"SLURMD?_(?!CONF|CLUSTER_NAME|SUBMIT_|ARRAY_|JOB_NAME)\w+")


def in_allocation(env: dict[bytes, bytes], agents: Mapping[bytes, bytes], start: Start) -> dict[bytes, bytes]:
    """A job may have been submitted in another allocation. Only a launcher is let start steps in this one."""
    env = {name: value for name, value in env.items() if not _NOT_THE_JOBS.fullmatch(name)}
    env |= {name: value for name, value in agents.items() if _ALLOCATION_VARIABLES.fullmatch(name)}
    if start.hosts is not None:
        older_names = {
            b"SLURM_JOBID": b"SLURM_JOB_ID",
            b"SLURM_NODELIST": b"SLURM_JOB_NODELIST",
            b"SLURM_TASKS_PER_NODE": b"SLURM_JOB_CPUS_PER_NODE",
        }
        env |= {old: env[new] for old, new in older_names.items() if new in env} | {b"SLURM_OVERLAP": b"1"}
    return env
