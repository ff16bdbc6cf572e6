"""This module undoes the limits, niceness and CPU affinity that Hirsel inherits from whatever started it.

Every rank descends from that command, so what cannot be undone binds all jobs, and `hirsel doctor` names it.
"""

from __future__ import annotations

import contextlib
import glob
import os
import resource
from collections.abc import Iterator

from hirsel.home.layout import sysfs_root
from hirsel.home.rlimits import get_limit, set_limit
from hirsel.model.gpus.cards import Finding
from hirsel.model.jobs.rlimits import RESOURCES, UNLIMITED
from hirsel.model.units import MIB, format_duration, format_size

_ALLOCATION_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")
_USUAL_STACK = 8 * MIB
_USUAL_HARD_LIMITS = {
    "cpu": (UNLIMITED, "CPU time (ulimit -t)", format_duration),
    "as": (UNLIMITED, "address space (ulimit -v)", format_size),
    "data": (UNLIMITED, "data (ulimit -d)", format_size),
    "fsize": (UNLIMITED, "file size (ulimit -f)", format_size),
    "stack": (UNLIMITED, "stack size (ulimit -s)", format_size),
    "core": (UNLIMITED, "core dumps (ulimit -c)", format_size),
    "nofile": (4096, "open files (ulimit -n)", str),
    "nproc": (4096, "processes (ulimit -u)", str),
}
"""For each limit, this holds the least that an ordinary login has, its name in words, and its format."""
_RESTART = (
    "Run `hirsel down --keep-jobs && hirsel up` from a shell without it. "
    "That takes effect once the jobs that run on this node have ended."
)


def in_allocation() -> bool:
    """Say whether a batch system started this process, and so chose its cores and limits on purpose."""
    return any(name in os.environ for name in _ALLOCATION_VARIABLES)


def raise_soft_limits() -> None:
    """Raise each soft limit that could hamper Hirsel, or a job whose submitter sent none."""
    for number in (*RESOURCES.values(), resource.RLIMIT_MEMLOCK):
        soft, hard = get_limit(number)
        if number == resource.RLIMIT_STACK:  # which is also the size of every thread's stack
            set_limit(number, min(max(soft, _USUAL_STACK), hard), hard)
        elif number != resource.RLIMIT_CORE:
            set_limit(number, hard, hard)


def reset_to_machine_defaults() -> None:
    """Take niceness 0 and the cores and hard limits of process 1, as far as this process is allowed."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(1))
    for name, (usual, *_) in _USUAL_HARD_LIMITS.items():
        soft, hard = get_limit(number := RESOURCES[name])
        with contextlib.suppress(OSError, ValueError):
            if hard < usual:
                set_limit(number, soft, max(hard, get_limit(number, pid=1)[1]))
    raise_soft_limits()
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(0, least_niceness()))
    _leave_the_background()


def _leave_the_background() -> None:
    """Undo `chrt --idle`, `chrt --batch` and `ionice`, which often go with `nice`."""
    import psutil  # which the keeper does without

    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) in (os.SCHED_IDLE, os.SCHED_BATCH):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with contextlib.suppress(OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_NONE)


def least_niceness() -> int:
    """Return the lowest niceness that this process may take."""
    if os.geteuid() == 0:
        return -20
    return min(os.getpriority(os.PRIO_PROCESS, 0), max(-20, 20 - get_limit(resource.RLIMIT_NICE)[0]))


def is_more_restricted(pid: int) -> bool:
    """Say whether that process is nicer than this one, has fewer cores, or has a lower hard limit."""
    try:
        return (
            os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)
            or os.sched_getscheduler(pid) == os.SCHED_IDLE != os.sched_getscheduler(0)
            or os.sched_getaffinity(pid) < os.sched_getaffinity(0)
            or any(
                get_limit(number, pid)[1] < get_limit(number)[1]
                for number in (*RESOURCES.values(), resource.RLIMIT_MEMLOCK)
            )
        )
    except OSError:
        return False


def restrictions_of(keeper: int) -> Iterator[Finding]:
    """Yield a finding for each thing that the keeper has inherited, and passes on to every rank."""
    with contextlib.suppress(OSError):  # it has just exited
        if (niceness := os.getpriority(os.PRIO_PROCESS, keeper)) > 0:
            text = f"Hirsel was started with niceness {niceness}, and only root can give a job a lower one"
            yield Finding("warning", "limits", text, _RESTART)
        if os.sched_getscheduler(keeper) == os.SCHED_IDLE:
            text = "Hirsel was started with the idle policy (chrt --idle), so jobs get only spare CPU time"
            yield Finding("warning", "limits", text, _RESTART)
        for name, (usual, words, show) in _USUAL_HARD_LIMITS.items():
            if (hard := get_limit(RESOURCES[name], keeper)[1]) < usual:
                text = (
                    f"Hirsel was started with a hard limit of {show(hard)} on {words}, which binds every job"
                )
                yield Finding("note" if name == "core" else "warning", "limits", text, _RESTART)
        cores, everyones = os.sched_getaffinity(keeper), os.sched_getaffinity(1)
        if cores < everyones and not in_allocation():
            text = f"Hirsel was started with a CPU affinity of {len(cores)} of the {len(everyones)} cores"
            yield Finding("note", "limits", text, _RESTART)
        locked = get_limit(resource.RLIMIT_MEMLOCK, keeper)[1]
        if locked < UNLIMITED and glob.glob(f"{sysfs_root()}/class/infiniband/*"):
            yield Finding(
                "warning",
                "limits",
                f"jobs can lock only {format_size(locked)} of memory (ulimit -l), too little for InfiniBand",
                "Set LimitMEMLOCK=infinity in the unit, or raise memlock in /etc/security/limits.conf.",
            )
