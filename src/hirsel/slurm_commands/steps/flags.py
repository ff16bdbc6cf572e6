"""This module lists `srun`'s flags, and says which of them a step honours, ignores or refuses."""

from __future__ import annotations

from collections.abc import Mapping

from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.job_flags import JOB_FLAGS, Options, check_flags, usage

OWN = """
    m|distribution= e|error= exact export= external-launcher gpu-bind= h|help I|immediate=? i|input= jobid=
    K|kill-on-bad-exit=? l|label mpi= open-mode= o|output= overlap E|preserve-env pty=? quit-on-interrupt
    r|relative= X|disable-status u|unbuffered usage W|wait= whole cpu-bind|cpu_bind=
"""
"""These say how the tasks run, also where `srun` first submits a job for them."""
_HARMLESS = {
    "Hirsel does not choose or bind by the layout of a node's hardware": "accel-bind= mem_bind=",
    "Hirsel has no such setting": "debugger-test msg-timeout= slurmd-debug= T|threads= wait-for-children",
    "every limit of srun is passed on": "propagate=?",
}
_REFUSED = {
    "start each program with an srun of its own, or choose it by SLURM_PROCID": "multi-prog",
    "call it in the command": "epilog= prolog= task-epilog= task-prolog=",
    "copy the program with a step of its own": "bcast=? bcast-exclude= compress=? send-libs=?",
    "Hirsel has no heterogeneous jobs": "het-group|pack-group=",
    "Hirsel reserves no ports for a step": "resv-ports=?",
    "Hirsel forwards no display": "x11=?",
    "a step runs only within a job": "Z|no-allocate",
    "write sbatch --test-only": "test-only",
}
FLAGS = Flags(" ".join((JOB_FLAGS, OWN, *_HARMLESS.values(), *_REFUSED.values())))

_OF_A_NEW_JOB = """
    account comment constraint mail-type mail-user mincpus nice partition priority qos reservation
    use-min-nodes wckey
"""
_NEVER_IN_A_STEP = ("begin", "dependency", "hold", "signal")
_VALUES = {
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_WAIT": "wait",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_CPU_BIND": "cpu-bind",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_STDERRMODE": "error",
    "SRUN_INPUT": "input",
    "SRUN_OUTPUT": "output",
    "SRUN_ERROR": "error",
}
_SWITCHES = {
    "SLURM_OVERLAP": "overlap",
    "SLURM_EXACT": "exact",
    "SLURM_LABELIO": "label",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_DISABLE_STATUS": "disable-status",
}


def help_text() -> str:
    import textwrap

    def listed(table: dict[str, str]) -> str:
        return " ".join(
            sorted(f"--{flag.name}" for flag in set(Flags(" ".join(table.values())).long.values()))
        )

    own = (
        f"Of srun's own, ignored with a note: {listed(_HARMLESS)}",
        f"Of srun's own, refused: {listed(_REFUSED)}",
    )
    wrapped = (textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False) for text in own)
    return "\n\n".join((usage("srun [FLAGS] COMMAND [ARGUMENTS]", OWN), *wrapped))


def options_in(env: Mapping[str, str]) -> Options:
    """Return the flags that variables stand for. Those that count tasks and nodes are the job's defaults."""
    options: Options = {flag: env[name] for name, flag in _VALUES.items() if env.get(name)}
    return options | {flag: None for name, flag in _SWITCHES.items() if env.get(name, "0") not in ("0", "no")}


def split(options: Options) -> tuple[Options, Options]:
    """Check `srun`'s own flags. Return those that any job could be asked for with, and then its own."""
    for reason, entries in _REFUSED.items():
        for name in options.keys() & Flags(entries).long.keys():
            raise SlurmError(f"--{name} is not supported: {reason}")
    own = set(Flags(OWN).long)
    for reason, entries in _HARMLESS.items():
        for name in sorted(options.keys() & Flags(entries).long.keys()):
            note(f"--{name} is ignored: {reason}")
            own.add(name)
    if not set((options.get("cpu-bind") or "q").lower().split(",")) <= {"q", "quiet", "no", "none"}:
        note("--cpu-bind is ignored: Hirsel binds no task to cores")
    return (
        {name: value for name, value in options.items() if name not in own},
        {name: value for name, value in options.items() if name in own},
    )


def check_within_job(options: Options) -> None:
    """Refuse or note the flags that only a new job could honour."""
    check_flags(options)
    for name in options.keys() & _NEVER_IN_A_STEP:
        raise SlurmError(f"--{name} is not supported for a step within a job: give it to sbatch")
    for name in sorted(options.keys() & _OF_A_NEW_JOB.split()):
        note(f"--{name} is ignored: the step runs within a job that has already started")
