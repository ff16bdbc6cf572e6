"""This module gives the ranks of a batch job Slurm's variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from hirsel.model.batch.programs import COMMANDS_FOLDER
from hirsel.model.batch.variables import placement_variables, task_counts, without_job_variables
from hirsel.model.gpus.cards import Card
from hirsel.model.messages import Start
from hirsel.node.launch.protocol import DEFAULT_PATH


def with_batch_variables(
    env: Mapping[bytes, bytes], start: Start, node: str, cards: Mapping[str, Card]
) -> dict[bytes, bytes]:
    """Return `env` with the variables that all tasks on this grant share. The keeper adds each one's ids."""
    assert start.command is not None and start.command.batch is not None
    batch, (place,) = start.command.batch, start.places.values()
    names, cpus = list(start.node_cpus), list(start.node_cpus.values())
    added = placement_variables(names, cpus, batch.tasks, batch.cpus_per_task) | {
        "SLURM_CPUS_ON_NODE": str(cpus[start.node_rank]),
        "SLURM_NODEID": str(start.node_rank),
        "SLURM_NODE_ALIASES": "(null)",
        "SLURM_PRIO_PROCESS": str(start.command.niceness or 0),
        "SLURM_TOPOLOGY_ADDR": node,
        "SLURM_TOPOLOGY_ADDR_PATTERN": "node",
        "SLURMD_NODENAME": node,
        "SLURM_JOB_NAME": start.name,
        "HOSTNAME": os.uname().nodename,
        "HIRSEL_SLURM_PYTHON": sys.executable,
    }
    added |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0")
    if b"SLURM_MEM_PER_NODE" in batch.variables:  # this and the name may have been updated
        added["SLURM_MEM_PER_NODE"] = str(place.memory_bytes >> 20)
    if place.leases:
        held = (cards.get(lease.card_uuid) for lease in place.leases)
        added["SLURM_JOB_GPUS"] = ",".join(str(card.index) for card in held if card)
        added["SLURM_GPUS_ON_NODE"] = str(len(place.leases))
    folders = env.get(b"PATH", DEFAULT_PATH).split(b":")
    ours = os.fsencode(COMMANDS_FOLDER)
    path = b":".join([ours, *(folder for folder in folders if folder != ours)])
    encoded = {name.encode(): os.fsencode(value) for name, value in added.items()}
    # Scripts write `rm -r $TMPDIR/*`, since Slurm never leaves it empty.
    encoded[b"TMPDIR"] = env.get(b"TMPDIR") or b"/tmp"
    return without_job_variables(env) | batch.variables | encoded | {b"PATH": path}


def likely_processes(start: Start) -> int:
    """Return how many processes are likely to share the node's CPUs: one for each task, or for each card."""
    assert start.command is not None and start.command.batch is not None
    batch, (place,) = start.command.batch, start.places.values()
    tasks = task_counts(list(start.node_cpus.values()), batch.tasks or start.node_count, batch.cpus_per_task)
    return max(tasks[start.node_rank], len(place.leases))
