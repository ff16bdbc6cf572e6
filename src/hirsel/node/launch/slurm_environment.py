"""This module decides which of Slurm's variables a rank gets, on a node that is part of an allocation."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from hirsel.model.messages import Start

_ALLOCATION_VARIABLES = re.compile(rb"SLURM_JOB_(?!GPUS|NAME)\w+|SLURMD_NODENAME")
_NOT_THE_JOBS = re.compile(rb"SLURMD?_(?!CONF|CLUSTER_NAME|SUBMIT_|ARRAY_|JOB_NAME)\w+")
_REFUSE_SRUN = os.fsencode(os.path.join(os.path.dirname(os.path.abspath(__file__)), "refuse_srun.sh"))


def with_allocation_variables(
    env: dict[bytes, bytes], agent_env: Mapping[bytes, bytes], start: Start
) -> dict[bytes, bytes]:
    """Return `env` with this allocation's variables, in place of those of any that the job was submitted in.

    Only a launcher may start steps. Any other job's steps would get the whole allocation's nodes and cards.
    """
    env = {name: value for name, value in env.items() if not _NOT_THE_JOBS.fullmatch(name)}
    env |= {name: value for name, value in agent_env.items() if _ALLOCATION_VARIABLES.fullmatch(name)}
    if start.hosts is not None:
        older_names = {
            b"SLURM_JOBID": b"SLURM_JOB_ID",
            b"SLURM_NODELIST": b"SLURM_JOB_NODELIST",
            b"SLURM_TASKS_PER_NODE": b"SLURM_JOB_CPUS_PER_NODE",
        }
        env |= {old: env[new] for old, new in older_names.items() if new in env} | {b"SLURM_OVERLAP": b"1"}
    elif b"SLURM_JOB_NODELIST" in agent_env:  # without it, the id was only inherited and names no nodes
        env |= dict.fromkeys((b"SLURM_PROLOG", b"SLURM_TASK_PROLOG"), _REFUSE_SRUN)
        # The name begins with SLURM_ because `srun --export` always passes those on.
        env[b"SLURM_HIRSEL_ALLOCATION"] = agent_env[b"SLURM_JOB_ID"]
    return env
