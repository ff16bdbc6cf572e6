"""This module makes those of Slurm's variables that are known only once a job has its nodes."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from hirsel.model.batch.hostlists import compress
from hirsel.model.batch.ids import numeric_id

_OF_A_JOB = re.compile(
    rb"SLURM_(JOB\w*|ARRAY_\w+|RESTART_COUNT|(CPUS|MEM|TRES)_\w+|GPUS\w*|OVERLAP|OVERCOMMIT|HIRSEL_\w+)"
    rb"|SLURM_TASK_PID|SLURMD_NODENAME|HIRSEL_SLURM_\w+"
)


def without_job_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Return `env` without what describes the job that it comes from."""
    return {name: value for name, value in env.items() if not _OF_A_JOB.fullmatch(name)}


def task_counts(cpus: Sequence[int], tasks: int | None, cpus_per_task: int = 1) -> list[int]:
    """Deal tasks to nodes with these CPUs, as evenly as they fit. With no count, say how many would fit."""
    room = [max(1, each // cpus_per_task) for each in cpus]
    if tasks is None:
        return room
    if tasks > sum(room):  # --overcommit
        room = [tasks] * len(room)
    level = bisect_right(range(max(room) + 1), tasks, key=lambda n: sum(min(n, each) for each in room)) - 1
    counts = [min(level, each) for each in room]
    for at in [at for at, each in enumerate(room) if each > level][: tasks - sum(counts)]:
        counts[at] += 1
    return counts


def repeated(counts: Iterable[int]) -> str:
    """Write counts by node as Slurm does, as in `2(x2),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def placement_variables(
    nodes: Sequence[str], cpus: int | Sequence[int], tasks: int | None, cpus_per_task: int = 1
) -> dict[str, str]:
    """Return the variables of a job on these nodes. `cpus` is what each has, or what all have alike."""
    names, count = compress(nodes), str(len(nodes))
    cpus = [cpus] * len(nodes) if isinstance(cpus, int) else cpus
    return {
        "SLURM_JOB_NODELIST": names,
        "SLURM_NODELIST": names,
        "SLURM_JOB_NUM_NODES": count,
        "SLURM_NNODES": count,
        "SLURM_JOB_CPUS_PER_NODE": repeated(cpus),
        "SLURM_TASKS_PER_NODE": repeated(task_counts(cpus, tasks, cpus_per_task)),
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
