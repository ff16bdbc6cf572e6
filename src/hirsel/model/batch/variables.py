"""This module makes those of Slurm's variables that are known only once a job has its nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from hirsel.model.batch.hostlists import compress
from hirsel.model.batch.ids import numeric_id

_OF_A_JOB = re.compile(
    rb"SLURM_(JOB\w*|ARRAY_\w+|RESTART_COUNT|(CPUS|MEM|TRES)_\w+|GPUS\w*|OVERLAP|OVERCOMMIT|HIRSEL_\w+)"
    rb"|SLURMD_NODENAME|HIRSEL_SLURM_\w+"
)


def without_job_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Return `env` without what describes the job that it comes from."""
    return {name: value for name, value in env.items() if not _OF_A_JOB.fullmatch(name)}


def task_counts(nodes: int, tasks: int | None) -> list[int]:
    """Return how many tasks each node has. Without a count of tasks, it is one."""
    each, extra = divmod(tasks or nodes, nodes)
    return [each + 1] * extra + [each] * (nodes - extra)


def repeated(counts: Iterable[int]) -> str:
    """Write counts by node as Slurm does, as in `2(x2),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def placement_variables(
    nodes: Sequence[str], cpus: int, tasks: int | None, cpus_per_task: int = 1
) -> dict[str, str]:
    """Return the variables of a job on these nodes, with that many CPUs on each.

    With no count of tasks, `SLURM_TASKS_PER_NODE` says how many would fit, which `mpirun` takes as its slots.
    """
    tasks = tasks or max(1, cpus // cpus_per_task) * len(nodes)
    names, count = compress(nodes), str(len(nodes))
    return {
        "SLURM_JOB_NODELIST": names,
        "SLURM_NODELIST": names,
        "SLURM_JOB_NUM_NODES": count,
        "SLURM_NNODES": count,
        "SLURM_JOB_CPUS_PER_NODE": repeated([cpus] * len(nodes)),
        "SLURM_TASKS_PER_NODE": repeated(task_counts(len(nodes), tasks)),
    }


def identity_variables(job: int, index: int | None, attempt: int) -> dict[str, str]:
    """Return the variables that name one run of a job. `HIRSEL_SLURM_JOB_ID` marks them as Hirsel's own."""
    variables = dict.fromkeys(
        ("SLURM_JOB_ID", "SLURM_JOBID", "HIRSEL_SLURM_JOB_ID"), str(numeric_id(job, index))
    )
    if index is not None:
        variables |= {"SLURM_ARRAY_JOB_ID": str(job), "SLURM_ARRAY_TASK_ID": str(index)}
    if attempt > 1:
        variables["SLURM_RESTART_COUNT"] = str(attempt - 1)
    return variables
