"""This module finds what Slurm gave the allocation on each node, and so what each agent may offer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hirsel.slurm.allocation import Allocation, ask
from hirsel.slurm.job_details import JobDetails


class Allotment(NamedTuple):
    """An allotment is the allocation's part of one node."""

    cpus: int
    memory_mib: int | None
    """This is `None` where Slurm knows nothing of memory."""
    slurm_has_cards: bool
    """Slurm hands out this node's GPUs, so the allocation has only those that it names."""
    whole_node: bool


def allotments(
    allocation: Allocation, details: JobDetails, environ: Mapping[str, str]
) -> dict[str, Allotment]:
    cpus = allocation.cpus()
    listing = ask(
        "sinfo", "--noheader", "--all", "--Node", f"--nodes={','.join(cpus)}", "--format=%N %c %m %G"
    )
    nodes = {row[0]: row for line in listing.splitlines() if len(row := line.split()) == 4}
    found = {}
    for name, count in cpus.items():
        _, all_cpus, all_memory, gres = nodes.get(name, (name, "0", "0", "gpu"))
        # Where memory is not something that Slurm counts, the request is all there is to go by.
        memory = details.memory_mib.get(name) or _asked_memory(environ, count) or int(all_memory)
        found[name] = Allotment(
            count, memory if memory > 1 else None, "gpu" in gres, count >= int(all_cpus) > 0
        )
    return found


def _asked_memory(environ: Mapping[str, str], cpus: int) -> int:
    for variable, times in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", cpus)):
        if (value := environ.get(variable, "")).isdecimal():
            return int(value) * times
    return 0


def visible_cards(allotment: Allotment, named: str | None, simulated: bool) -> str | None:
    """Return an agent's `CUDA_VISIBLE_DEVICES`, given the one that Slurm set for its step."""
    if named is not None or ((allotment.whole_node or simulated) and not allotment.slurm_has_cards):
        return named
    return ""
