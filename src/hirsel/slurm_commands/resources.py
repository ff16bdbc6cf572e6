"""This module works out how many nodes a job takes, and what it holds on each. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hirsel.model.limits import MAX_RANKS
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, UsageError, note
from hirsel.slurm_commands.gres import Gpus, read_gpus
from hirsel.slurm_commands.units import parse_count, parse_memory

_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


class Layout(NamedTuple):
    """A job holds these CPUs, megabytes and GPUs on each of its nodes, or else for each of its tasks."""

    nodes: int
    """With `by_task`, 0 leaves the number to the pool."""
    tasks: int | None
    """Without this, `srun` starts one task on each node."""
    cpus: int
    megabytes: int
    gpus: int
    by_task: bool = False

    @property
    def ranks(self) -> int:
        return (self.tasks or 1) if self.by_task else self.nodes


class Resources(NamedTuple):
    """This is what a job's flags ask for, before the number of its nodes is settled."""

    nodes: tuple[int, int] | None
    """The least and the most."""
    counts: dict[str, int]
    """The flags that count tasks, CPUs or megabytes."""
    gpus: Gpus
    overcommit: bool = False


def read_resources(options: Mapping[str, str | None]) -> Resources:
    counts = {name: parse_count(options[name] or "", f"--{name}") for name in _COUNTS if name in options}
    counts |= {name: parse_memory(options[name] or "", f"--{name}") for name in _MEMORY if name in options}
    gpus = read_gpus(options)
    if len(counts.keys() & _MEMORY) > 1:
        raise SlurmError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
    if "cpus-per-gpu" in counts and "cpus-per-task" in counts:
        raise SlurmError("--cpus-per-gpu is mutually exclusive with --cpus-per-task")
    if "ntasks-per-gpu" in counts and gpus.per_task:
        raise SlurmError("--ntasks-per-gpu is mutually exclusive with --gpus-per-task")
    nodes = _node_range(options["nodes"] or "") if "nodes" in options else None
    if gpus.per_task and not (gpus.total or gpus.per_node or counts.keys() & {"ntasks", "ntasks-per-node"}):
        if not nodes:
            raise SlurmError("--gpus-per-task needs a count of tasks, nodes or GPUs: -n, -N or --gpus")
        counts["ntasks"] = nodes[0]
    if gpus.total and gpus.total < (gpus.per_node or 0):
        raise SlurmError("--gpus is for the whole job, so it cannot be less than --gres or --gpus-per-node")
    if gpus.total and gpus.per_task and counts.get("ntasks") not in (None, gpus.total // gpus.per_task):
        raise SlurmError("--gpus and --gpus-per-task make another number of tasks than --ntasks")
    if "ntasks-per-gpu" in counts and not (gpus.total or gpus.per_node):
        if "ntasks" not in counts:
            raise SlurmError("--ntasks-per-gpu needs a count of tasks or GPUs: --ntasks, --gpus or --gres")
        gpus = gpus._replace(total=_share(counts["ntasks"], counts["ntasks-per-gpu"]))
    for name in ("cpus-per-gpu", "mem-per-gpu"):
        if name in counts and not (gpus.total or gpus.per_node or gpus.per_task):
            note(f"--{name} is ignored: the job asks for no GPU")
            del counts[name]
    return Resources(nodes, counts, gpus, "overcommit" in options)


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip())
    span = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < span[0] <= min(span[1], MAX_RANKS):
        raise UsageError(f"Invalid node count specification {quoted(text)}")
    return span[0], min(span[1], MAX_RANKS)


def choose_layout(
    asked: Resources, fits: Callable[[Layout], bool], named: int = 0, divisible: bool = True
) -> Layout:
    """Return the layout on the fewest nodes that `fits`, or else on the fewest, for the pool to refuse.

    `named` is the number of nodes in `--nodelist`. Where the flags leave no choice, `fits` is not called.
    A job that is `divisible` is laid out by task where holding the same on each node would not do.
    """
    counts = _node_counts(asked, named)
    fewest = _layout_on(asked, counts[0])
    even = fewest if len(counts) == 1 else next(filter(fits, (_layout_on(asked, n) for n in counts)), None)
    layout = even or fewest
    if divisible and (by_task := _by_task(asked, layout.nodes)):
        if even and (by_task.tasks or 0) % even.nodes:
            return by_task
        if not even and not asked.nodes and "ntasks-per-node" not in asked.counts:
            return by_task._replace(nodes=0)
    wanted = asked.gpus.total or (asked.gpus.per_task or 0) * (layout.tasks or 0)
    if not asked.gpus.per_node and 0 < wanted < layout.gpus * layout.nodes:
        note(f"the job holds {layout.gpus * layout.nodes} GPUs for the {wanted} asked, as many on each node")
    return layout


def _by_task(asked: Resources, nodes: int) -> Layout | None:
    """Return the job as its tasks' amounts, unless it asks for something on each node."""
    gpus, tasks = asked.gpus, _fixed_tasks(asked)
    if not tasks or asked.overcommit or gpus.per_node or (gpus.total or 0) % tasks:
        return None
    if asked.counts.keys() & {"mem", "mincpus"}:
        return None
    return _layout_on(asked, tasks)._replace(nodes=nodes, by_task=True)


def _node_counts(asked: Resources, named: int) -> range:
    gpus, per_node = asked.gpus, asked.counts.get("ntasks-per-node")
    tasks = _fixed_tasks(asked)
    if asked.nodes:
        least, most = asked.nodes
    elif named:
        least = most = min(named, tasks or named)
    elif tasks and per_node:
        least = most = _share(tasks, per_node)
    else:
        least, most = 1, min(tasks or gpus.total or 1, MAX_RANKS)
    if tasks and tasks < least:
        note(f"Warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}")
        least = tasks
    most = min(most, tasks or most, gpus.total or most)
    if tasks and per_node:
        least = max(least, _share(tasks, per_node))
    if gpus.total and gpus.per_node:
        needed = _share(gpus.total, gpus.per_node)
        least, most = max(least, needed), min(most, needed)
    if least > most:
        raise SlurmError(
            "Requested node configuration is not available: the counts of nodes, tasks and GPUs contradict "
            "each other"
        )
    return range(least, most + 1)


def _fixed_tasks(asked: Resources) -> int | None:
    """Return the number of tasks, if it does not depend on the number of nodes."""
    gpus = asked.gpus
    if "ntasks" in asked.counts or not gpus.total:
        return asked.counts.get("ntasks")
    if gpus.per_task:
        return max(1, gpus.total // gpus.per_task)
    return gpus.total * asked.counts.get("ntasks-per-gpu", 0) or None


def _layout_on(asked: Resources, nodes: int) -> Layout:
    counts, gpus = asked.counts, asked.gpus
    on_each = counts.get("ntasks-per-node") or (gpus.per_node or 0) * counts.get("ntasks-per-gpu", 0)
    on_each = on_each or (gpus.per_task and (gpus.per_node or 0) // gpus.per_task) or 0
    tasks = _fixed_tasks(asked) or on_each * nodes or None
    most_tasks = _share(tasks or nodes, nodes)
    cards = max(gpus.per_node or 0, (gpus.per_task or 0) * most_tasks, _share(gpus.total or 0, nodes))
    cpus = max(
        counts.get("cpus-per-task", 1) * (1 if asked.overcommit else most_tasks),
        counts.get("cpus-per-gpu", 0) * cards,
        counts.get("mincpus", 0),
    )
    return Layout(nodes, tasks, cpus, megabytes_for(asked, cpus, cards), cards)


def megabytes_for(asked: Resources, cpus: int, gpus: int) -> int:
    return sum(
        asked.counts.get(name, 0) * times for name, times in zip(_MEMORY, (1, cpus, gpus), strict=True)
    )


def _share(amount: int, parts: int) -> int:
    return -(-amount // parts)
