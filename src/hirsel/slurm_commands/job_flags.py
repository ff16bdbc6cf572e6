"""This module lists the flags that ask for a job, and says which are honoured, ignored or refused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, UsageError, note
from hirsel.slurm_commands.flags import Flags, Given

Options = dict[str, str | None]
"""The flags that count, by their long names. One without a value has `None`."""

_HONOURED = """
    A|account= b|begin= D|chdir|workdir= comment= C|constraint= cpus-per-gpu= c|cpus-per-task= d|dependency=
    m|distribution= x|exclude= exclusive=? G|gpus= gpus-per-node= gpus-per-task= gres= H|hold J|job-name=
    mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= mincpus= nice=? F|nodefile= w|nodelist= N|nodes=
    n|ntasks= ntasks-per-gpu= ntasks-per-node|tasks-per-node= O|overcommit p|partition= priority= q|qos=
    Q|quiet reservation= signal= t|time= use-min-nodes v|verbose wait-all-nodes= wckey=
"""
_HARMLESS = {
    "Hirsel does not choose or bind by the layout of a node's hardware": """
        cores-per-socket= S|core-spec= B|extra-node-info= gpu-bind= gres-flags= hint= mem-bind=
        ntasks-per-core= ntasks-per-socket= sockets-per-node= thread-spec= threads-per-core= tres-bind=
    """,
    "Hirsel chooses among the nodes that fit by its own rules": """
        contiguous network= prefer= segment= spread-job switches= use-max-nodes
    """,
    "Hirsel changes no setting of the hardware": "cpu-freq= delay-boot= gpu-freq= power=",
    "the job gets its whole --time": "time-min=",
    "Hirsel does not promise disk space": "tmp=",
    "the job gets CPUs of its own": "s|oversubscribe",
    "a job that loses a node is stopped as a whole": "k|no-kill=?",
    "there is one pool": "cluster-constraint= M|clusters|cluster=",
    "Hirsel keeps no such records": "acctg-freq= extra= mcs-label= profile=",
    "Hirsel has no such setting": "oom-kill-step=? stepmgr",
}
_REFUSED = {
    "Hirsel has no burst buffers": "bb= bbf=",
    "use `hirsel submit --image`, or call the container's runtime in the script": """
        container= container-id= container-image= container-mounts= container-name= container-workdir=
        environment=
    """,
    "Hirsel cannot drop a job that would end too late": "deadline=",
    "a job runs as the user who submits it": "gid= uid=",
    "write --gpus-per-node": "gpus-per-socket=",
    "write --cpus-per-task or --gpus-per-task": "tres-per-task=",
    "Hirsel counts no licenses; an array's %N limits how many run at once": "L|licenses=",
    "Hirsel reboots no node": "reboot",
}
JOB_FLAGS = " ".join((_HONOURED, *_HARMLESS.values(), *_REFUSED.values()))
"""`sbatch`, `salloc` and `srun` all take these."""

_VARIABLES = """
    ACCOUNT ACCTG_FREQ ARRAY_INX=array BATCH BURST_BUFFER=bb CLUSTERS CONSTRAINT CONTAINER CORE_SPEC
    CPUS_PER_GPU DELAY_BOOT DISTRIBUTION ERROR EXCLUSIVE EXPORT GET_USER_ENV GPU_BIND GPU_FREQ GPUS
    GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GRES GRES_FLAGS HINT IGNORE_PBS IMMEDIATE INPUT JOB_NAME
    KILL_CMD=kill-command MEM_BIND MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE=mem NETWORK NO_BELL NO_KILL NO_REQUEUE
    OPEN_MODE OUTPUT OVERCOMMIT PARTITION POWER PROFILE QOS REQ_SWITCH=switches REQUEUE RESERVATION SIGNAL
    SPREAD_JOB THREAD_SPEC THREADS_PER_CORE TIMELIMIT=time USE_MIN_NODES WAIT WAIT_ALL_NODES WCKEY
"""
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}


def from_variables(prefix: str, flags: Flags) -> Given:
    """Return the flags that variables such as `SBATCH_PARTITION` stand for."""
    given: Given = []
    for entry in _VARIABLES.split():
        variable, _, name = entry.partition("=")
        flag = flags.long.get(name or variable.lower().replace("_", "-"))
        if flag is None or (value := os.environ.get(prefix + variable)) is None:
            continue
        if flag.needs_value:
            given += [(flag.name, value)] if value else []
        elif value.lower() not in ("0", "no"):
            given.append((flag.name, None))
    return given


def merged(directives: Given, variables: Given, typed: Given) -> Options:
    """Return the flags that count. Variables beat directives, and the command line beats both."""
    if any(name in _MEMORY for name, _ in (*directives, *typed)):
        chosen = {name for name, _ in (*directives, *typed)}
        variables = [(name, value) for name, value in variables if name not in _MEMORY - chosen]
    options: Options = {}
    for name, value in (*directives, *variables, *typed):
        options.pop(_OPPOSITES.get(name, ""), None)
        if name == "mail-type" and options.get(name) and (value or "").upper() != "NONE":
            value = f"{options[name]},{value}"
        options[name] = value
    return options


def check_flags(options: Mapping[str, str | None]) -> None:
    """Refuse a flag that would change the result and cannot be honoured, and note each harmless one."""
    for reason, name in _among(_REFUSED, options):
        raise SlurmError(f"--{name} is not supported: {reason}")
    if (order := (options.get("distribution") or "").lower()).startswith(("arbitrary", "plane")):
        raise SlurmError(f"--distribution={order} is not supported: choose block or cyclic")
    if not order.startswith(("block", "cyclic", "*", "pack", "nopack")) and order:
        raise UsageError(f"Invalid --distribution specification {quoted(order)}; choose block or cyclic")
    for reason, name in _among(_HARMLESS, options):
        note(f"--{name} is ignored: {reason}")


def _among(table: dict[str, str], options: Mapping[str, str | None]) -> Iterable[tuple[str, str]]:
    for reason, entries in table.items():
        yield from ((reason, name) for name in Flags(entries).long if name in options)


def usage(line: str, own: str) -> str:
    """Return a command's help. `own` has the flags that only this command honours."""
    import textwrap

    def listed(entries: str) -> str:
        flags = Flags(entries)
        letters = {flag.name: f"-{letter}/" for letter, flag in flags.short.items()}
        words = [
            f"{letters.get(name, '')}--{name}{'=' * flag.needs_value}"
            for name, flag in sorted(flags.long.items())
            if name == flag.name
        ]
        indent = "  "
        return textwrap.fill(
            " ".join(words), 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )

    return (
        f"Usage: {line}\n\nThis is Hirsel's. The manual's page \"Coming from Slurm\" says what differs.\n\n"
        f"As in Slurm:\n{listed(f'{_HONOURED} {own}')}\n\n"
        f"Ignored, with a note:\n{listed(' '.join(_HARMLESS.values()))}\n\n"
        f"Refused:\n{listed(' '.join(_REFUSED.values()))}"
    )
