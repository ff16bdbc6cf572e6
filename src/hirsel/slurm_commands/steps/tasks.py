"""This module numbers a step's tasks, and gives each its variables and its cards. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hirsel.model.batch.hostlists import compress
from hirsel.model.batch.variables import repeated
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.job_flags import Options

Binding = Callable[[int, Sequence[int]], Sequence[int]]
"""A binding takes a task's place on its node and the step's cards there, and returns those that it sees."""
_ALWAYS_EXPORTED = ("SLURM_", "SLURMD_", "HIRSEL_SLURM_")


class Node(NamedTuple):
    """This is a step's part of one node."""

    name: str
    rank: int
    cpus: int
    cards: Sequence[int]
    """These are places in the list of the rank's slices."""
    card_numbers: Sequence[int | None]
    """These are the same cards, as `nvidia-smi` numbers them."""
    tasks: Sequence[int]


def distribution_of(options: Options, mpi: bool) -> str | None:
    """Return `block` or `cyclic`, if the flags say how tasks are dealt to nodes."""
    if not (text := options.get("distribution")):
        return None
    over_nodes, *within = re.split("[:,]", text.lower().replace("*", "block"))
    if over_nodes not in ("block", "cyclic") or "pack" in within:
        raise SlurmError(f"--distribution={text} is not supported: choose block or cyclic, or nodes with -w")
    if over_nodes == "cyclic" and mpi:
        raise SlurmError("--distribution=cyclic is not supported with --mpi, whose ranks come in blocks")
    if set(within) - {"nopack"}:
        note("--distribution is ignored within a node: Hirsel binds no task to cores")
    return over_nodes


def number_tasks(counts: Sequence[int], distribution: str | None) -> list[list[int]]:
    """Return the numbers of each node's tasks."""
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    numbers: list[list[int]] = [[] for _ in counts]
    for task, (node, _) in enumerate(
        sorted(places, key=lambda x: x[::-1] if distribution == "cyclic" else x)
    ):
        numbers[node].append(task)
    return numbers


def binding_of(options: Options, per_task: int | None, tasks_per_gpu: int | None) -> Binding:
    text = re.sub(r"^verbose,?", "", (options.get("gpu-bind") or "").lower())
    if text == "closest":
        note("--gpu-bind=closest is ignored: Hirsel does not bind by the layout of a node's hardware")
    elif text == "none":
        per_task = tasks_per_gpu = None
    elif match := re.fullmatch(r"(per_task|single):([1-9][0-9]{0,5})", text):
        per_task, tasks_per_gpu = (int(match[2]), None) if match[1] == "per_task" else (None, int(match[2]))
    elif re.fullmatch(r"map_gpu:[0-9]{1,4}(,[0-9]{1,4})*", text):
        places = list(map(int, text.partition(":")[2].split(",")))
        return lambda local, cards: _mapped(places[local % len(places)], cards)
    elif text:
        raise SlurmError(
            f"--gpu-bind={quoted(text)} is not supported: choose none, per_task:N, single:N or map_gpu:LIST"
        )
    count, sharers = per_task or 1, 1 if per_task else tasks_per_gpu
    if not sharers:
        return lambda local, cards: cards
    return lambda local, cards: [
        cards[(local // sharers * count + at) % len(cards)] for at in range(min(count, len(cards)))
    ]


def _mapped(place: int, cards: Sequence[int]) -> Sequence[int]:
    if place >= len(cards):
        raise SlurmError(f"--gpu-bind names GPU {place}, and the step has {len(cards)} on a node")
    return [cards[place]]


def exported(text: str | None, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `--export` passes on. Slurm's own always pass."""
    entries = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text or "ALL")
    whole = any(entry.upper() == "ALL" for entry in entries)
    chosen = {name: value for name, value in env.items() if whole or name.startswith(_ALWAYS_EXPORTED)}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals:
            chosen[name] = re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", value)
        elif name in env:
            chosen[name] = env[name]
    return chosen


def step_variables(
    options: Options, number: int, nodes: Sequence[Node], distribution: str | None
) -> dict[str, str]:
    """Return the variables that all of a step's tasks share."""
    tasks, counts = sum(len(node.tasks) for node in nodes), repeated(len(node.tasks) for node in nodes)
    values: dict[str, object] = {
        "STEP_ID": number,
        "STEPID": number,
        "STEP_NODELIST": compress([node.name for node in nodes]),
        "STEP_NUM_NODES": len(nodes),
        "STEP_NUM_TASKS": tasks,
        "STEP_TASKS_PER_NODE": counts,
        "DISTRIBUTION": distribution or ("block" if tasks > len(nodes) else "cyclic"),
    }
    if "preserve-env" not in options:
        values |= {"NTASKS": tasks, "NPROCS": tasks, "NNODES": len(nodes), "TASKS_PER_NODE": counts}
    for flag in ("job-name", "cpus-per-task", "ntasks-per-node", "gpus-per-task"):
        if options.get(flag):
            values[flag.upper().replace("-", "_")] = options[flag]
    if int(options.get("ntasks-per-node") or tasks) * len(nodes) < tasks:  # it was ignored, with a warning
        del values["NTASKS_PER_NODE"]
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def task_variables(node: Node, node_id: int, local: int, cards: Sequence[int]) -> dict[str, str]:
    """Return the variables of one task, which sees these of its node's cards."""
    values: dict[str, object] = {
        "PROCID": node.tasks[local],
        "LOCALID": local,
        "NODEID": node_id,
        "GTIDS": ",".join(map(str, node.tasks)),
        "CPUS_ON_NODE": node.cpus,
        "TOPOLOGY_ADDR": node.name,
        "TOPOLOGY_ADDR_PATTERN": "node",
    }
    if cards:
        numbers = (node.card_numbers[node.cards.index(card)] for card in cards)
        values |= {"GPUS_ON_NODE": len(node.cards), "STEP_GPUS": ",".join(map(str, numbers))}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"SLURMD_NODENAME": node.name}
