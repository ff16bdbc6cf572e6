"""This module works out what a step asks of its job, from `srun`'s flags and the job's defaults."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hirsel.model.batch.hostlists import expand
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.gres import Gpus, read_gpus
from hirsel.slurm_commands.job_flags import Options
from hirsel.slurm_commands.units import parse_count, parse_memory

Counts = dict[str, int]
_MIB = 2**20
_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_DEFAULTS = {
    "nodes": "SLURM_NNODES",
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
}
_MPI_TYPES = r"pmix(_v[0-9])?|pmi2"


def job_defaults(env: Mapping[str, str], annotations: Mapping[str, str]) -> Counts:
    """Return the job's own counts. They come from its variables, unless those have been cleared."""
    cleared = "SLURM_NNODES" not in env
    defaults = {}
    for flag, variable in _DEFAULTS.items():
        noted = annotations.get("slurm." + flag.replace("-", "_"), "") if cleared else ""
        with contextlib.suppress(ValueError):  # a count of GPUs may follow a type
            defaults[flag] = int(env.get(variable, noted).rpartition(":")[2])
    if cleared:
        defaults.pop("nodes", None)
    return {flag: count for flag, count in defaults.items() if count > 0}


def step_request(options: Options, defaults: Counts, nodes: Sequence[str], name: str) -> dict[str, Any]:
    """Return the fields of a `StepRequest`. `nodes` are the job's, by rank."""
    asked = {flag: parse_count(options[flag] or "", f"--{flag}") for flag in _COUNTS if flag in options}
    required, excluded = _chosen_ranks(options, nodes)
    gpus = _gpus(options, defaults)
    ranks, tasks = _counts(options, asked, defaults, gpus, len(nodes), len(required), len(excluded))
    exact = "whole" not in options and bool(
        options.keys() & {"exact", "exclusive", "cpus-per-task", "cpus-per-gpu"}
    )
    on_a_node = gpus.per_node or -(-(gpus.total or (gpus.per_task or 0) * tasks) // ranks)
    cpus = asked.get("cpus-per-task") or (defaults.get("cpus-per-task", 1) if exact else 1)
    if "cpus-per-gpu" in asked and on_a_node:
        cpus = max(1, asked["cpus-per-gpu"] * on_a_node * ranks // tasks)
    memory = {flag: parse_memory(options[flag] or "", f"--{flag}") for flag in _MEMORY if flag in options}
    if len(memory) > 1:
        raise SlurmError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
    memory = memory or defaults
    return {
        "name": options.get("job-name") or name,
        "tasks": tasks,
        "ranks": ranks,
        "required": required if len(required) <= ranks else [],
        "excluded": excluded
        if len(required) <= ranks
        else [x for x in range(len(nodes)) if x not in required],
        "tasks_per_rank": _most_on_a_node(asked, ranks, tasks),
        "cpus_per_task": 0 if options.keys() & {"overcommit", "external-launcher"} else cpus,
        "exact": exact,
        "gpus_per_task": gpus.per_task,
        "gpus": gpus.per_node,
        "total_gpus": gpus.total,
        "memory_bytes": (memory.get("mem") or memory.get("mem-per-gpu", 0) * on_a_node) * _MIB,
        "memory_per_cpu": 0 if "mem" in memory else memory.get("mem-per-cpu", 0) * _MIB,
        "overlap": bool(options.keys() & {"overlap", "external-launcher"}),
        "mpi": wants_mpi(options) and tasks > 1,
    }


def check_gpu_type(options: Options, described: Iterable[str]) -> None:
    """Refuse a type that is not the job's. `described` are its own flags for GPUs, and its cards' models."""
    if (wanted := read_gpus(options).type) and not any(_plain(wanted) in _plain(x) for x in described):
        raise SlurmError(
            f"Invalid generic resource (gres) specification: the job has no GPU of type {quoted(wanted)}"
        )


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def wants_mpi(options: Options) -> bool:
    if (kind := options.get("mpi") or "none") != "none" and not re.fullmatch(_MPI_TYPES, kind):
        raise SlurmError(f"--mpi={kind} is not supported: choose pmix, pmi2 or none")
    return kind != "none"


def _gpus(options: Options, defaults: Counts) -> Gpus:
    if (options.get("gres") or "").lower() == "none":
        return Gpus(per_node=0)
    gpus = read_gpus(options)
    if any(count is not None for count in gpus[1:]) or "external-launcher" in options:
        return gpus
    return gpus._replace(per_task=defaults.get("gpus-per-task"))


def _chosen_ranks(options: Options, nodes: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the ranks that the step must use, and those that it must not."""
    named, shunned = (_names(options.get(flag) or "") for flag in ("nodelist", "exclude"))
    named += _names(options.get("nodefile") or "", is_file=True)
    for name in sorted(set(named) - set(nodes)):
        raise SlurmError(f"Requested node configuration is not available: the job has no node {quoted(name)}")
    first = parse_count(options.get("relative") or "0", "--relative", 0)
    if "relative" in options and (named or shunned):
        raise SlurmError("-r,--relative not allowed with -w,--nodelist or -x,--exclude.")
    return (
        [rank for rank, name in enumerate(nodes) if name in named],
        [rank for rank, name in enumerate(nodes) if name in shunned or rank < first],
    )


def _names(text: str, is_file: bool = False) -> list[str]:
    if text and (is_file or "/" in text):
        with open(text, encoding="utf-8-sig", errors="replace") as file:
            text = ",".join(word for line in file for word in line.partition("#")[0].split())
    return list(expand(text)) if text else []


def _counts(
    options: Options, asked: Counts, defaults: Counts, gpus: Gpus, held: int, required: int, excluded: int
) -> tuple[int, int]:
    """Return the number of nodes, and of tasks."""
    tasks = asked.get("ntasks")
    if tasks is None and gpus.total and (gpus.per_task or "ntasks-per-gpu" in asked):
        tasks = gpus.total // gpus.per_task if gpus.per_task else gpus.total * asked["ntasks-per-gpu"]
    tasks = tasks or defaults.get("ntasks")
    ranks = min(defaults.get("nodes", held), max(1, held - excluded), gpus.total or held)
    if "nodes" in options:
        least, dash, most = (options["nodes"] or "").partition("-")
        if (ranks := parse_count(least, "--nodes")) > held:
            raise SlurmError(f"Only allocated {held} nodes asked for {ranks}")
        if dash:
            ranks = max(ranks, min(parse_count(most, "--nodes"), held - excluded, tasks or held))
    elif required and not (tasks and "ntasks" not in asked):
        ranks = required
    per_node = asked.get("ntasks-per-node") or defaults.get("ntasks-per-node")
    per_node = per_node or (gpus.per_node or 0) * asked.get("ntasks-per-gpu", 0) or 1
    if tasks and tasks < ranks:
        if "quiet" not in options and ("nodes" in options or "nodes" in defaults):
            note(f"Warning: can't run {tasks} processes on {ranks} nodes, setting nnodes to {tasks}")
        ranks = tasks
    return ranks, tasks or ranks * per_node


def _most_on_a_node(asked: Counts, ranks: int, tasks: int) -> int | None:
    if (most := asked.get("ntasks-per-node")) and most * ranks < tasks:
        note(
            f"Warning: can't honor --ntasks-per-node set to {most} which doesn't match the requested tasks "
            f"{tasks} with the number of requested nodes {ranks}. Ignoring --ntasks-per-node."
        )
        return None
    return most
