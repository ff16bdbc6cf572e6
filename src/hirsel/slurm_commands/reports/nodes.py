"""This module describes the pool's nodes and partitions in Slurm's terms."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from hirsel.client.line import Line
from hirsel.model.records import NodeInfo
from hirsel.scheduling.resources.capacity import is_allowed, model_words
from hirsel.slurm_commands.reports.text import MIB
from hirsel.slurm_commands.site import Site, Terms, read_site

SHORT_STATES = {
    "down*": "down*",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
    "down": "down",
}
"""These are the states of a node, in the order in which `sinfo` lists them."""
_MAKERS = ("nvidia", "tesla", "geforce")


class Node(NamedTuple):
    """One node. Memory is in Slurm's megabytes, and CPUs are whole ones."""

    name: str
    address: str
    version: str
    state: str
    reason: str | None
    cpus: int
    allocated_cpus: int
    load: float
    """The CPUs that jobs are using."""
    memory: int
    allocated_memory: int
    free_memory: int
    """What jobs are not using of `memory`."""
    gpus: Counter[str]
    allocated_gpus: Counter[str]
    features: str
    partitions: tuple[str, ...]

    @property
    def gres(self) -> str:
        return ",".join(f"gpu:{model}:{count}" for model, count in self.gpus.items()) or "(null)"

    @property
    def gres_used(self) -> str:
        return ",".join(f"gpu:{model}:{self.allocated_gpus[model]}" for model in self.gpus) or "gpu:0"

    @property
    def in_service(self) -> bool:
        return self.state in ("idle", "mixed", "allocated")


class Cluster(NamedTuple):
    """The pool, as Slurm would show it."""

    nodes: list[Node]
    partitions: list[str]
    default_partition: str
    default_time: float | None
    max_time: float | None


def read_cluster(line: Line, named: Iterable[str] = ()) -> Cluster:
    """Describe the pool. A partition that is `named` but not mapped has every node, as for `sbatch`."""
    status, site = line.request("GET", "/v1/status"), read_site()
    partitions = {**dict.fromkeys((site.default_partition, *named), ()), **site.partitions}
    nodes = [_node(node, site, partitions) for node in status["nodes"]]
    return Cluster(
        nodes, list(partitions), site.default_partition, status.get("default_time"), status.get("max_time")
    )


def _node(view: dict[str, Any], site: Site, partitions: dict[str, Terms]) -> Node:
    info = NodeInfo(id=view["id"], name=view["name"], millicpus=0, memory_bytes=0, labels=view["labels"])
    mapped = [name for name, terms in site.constraints.items() if is_allowed(info, terms)]
    cards = [card for card in view["gpus"] if not card["for_guests"]]
    cpus, allocated = int(view["cpus"]), math.ceil(view["leased_cpus"])
    if view["state"] == "up":
        state = "idle" if not allocated else "allocated" if allocated >= cpus else "mixed"
    elif view["state"] == "draining":
        state = "draining" if allocated else "drained"
    else:
        state = "down*" if view["state"] == "lost" else "down"
    return Node(
        name=view["name"],
        address=view["address"] or view["name"],
        version=view["version"] or "N/A",
        state=state,
        reason=None if view["state"] == "up" else (view["maintenance"] or {}).get("reason") or view["reason"],
        cpus=cpus,
        allocated_cpus=min(allocated, cpus),
        load=sum(job["cpus"] for job in view["jobs"]),
        memory=view["memory_bytes"] // MIB,
        allocated_memory=view["leased_memory_bytes"] // MIB,
        free_memory=max(0, view["memory_bytes"] - sum(job["ram_bytes"] for job in view["jobs"])) // MIB,
        gpus=Counter(_gpu_type(card["model"]) for card in cards),
        allocated_gpus=Counter(_gpu_type(card["model"]) for card in cards if card["leased_bytes"]),
        features=",".join(dict.fromkeys([*mapped, *info.labels.values()])) or "(null)",
        partitions=tuple(name for name, terms in partitions.items() if is_allowed(info, terms)),
    )


def _gpu_type(model: str) -> str:
    """Return a name for a model that `--gres=gpu:TYPE` takes."""
    words = model_words(model)
    return "_".join([word for word in words if word not in _MAKERS] or words)
