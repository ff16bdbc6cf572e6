"""This module decides which job steps give each node's agent all of the allocation's GPUs there. No I/O.

A step that names no GPUs inherits its job's request, and applies it to its own tasks. With one task on a
node, `--gpus-per-task=1` then gives the agent one card, however many the job holds there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hirsel.slurm.job_details import JobDetails


class StepPlan(NamedTuple):
    """A step has one task on each of `nodes`, and `options` ask `srun` for that."""

    nodes: Sequence[str]
    options: list[str]


def plan_steps(nodes: Sequence[str], details: JobDetails) -> list[StepPlan]:
    """Return one step for all nodes where Slurm allows that, and otherwise one for each node."""
    gpus = {node: details.gpus.get(node, 0) for node in nodes}
    counts = set(gpus.values())
    if not details.asked_for_gpus or counts in ({0}, {details.gpus_per_node}):
        return [_plan(nodes)]
    # A step that names any resource inherits none, so it names the others too.
    others = details.other_gres
    if len(counts) == 1 and not details.gpus_per_node:
        return [_plan(nodes, _gres([f"gpu:{max(counts)}", *others]))]
    # Slurm refuses a count for each node that is above the job's own, or above its nodes' average. It takes
    # a total, but gives all of that only to a step of one node.
    plans = []
    for node, count in gpus.items():
        options = [f"--gpus={count}"] if count else []
        if others or not count:
            options.append(_gres(others))
        plans.append(_plan([node], f"--nodelist={node}", *options))
    return plans


def _plan(nodes: Sequence[str], *options: str) -> StepPlan:
    return StepPlan(nodes, [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", *options])


def _gres(entries: list[str]) -> str:
    return f"--gres={','.join(entries) or 'none'}"
