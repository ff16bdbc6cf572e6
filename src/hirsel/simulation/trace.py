"""This module reads a trace in the columns of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023)."""

from __future__ import annotations

from typing import NamedTuple

from hirsel.model.jobs.spec import MILLION, GpuRequest, ResourceRequest
from hirsel.model.text import quoted
from hirsel.model.units import MAX_CPUS, MAX_SIZE, MIB
from hirsel.simulation.csv_rows import Row, read_rows

MAX_NODES = 20_000
MAX_JOBS = 1_000_000
MAX_CARDS = 64
"""One node has no more cards than this."""
MAX_TIME = 10**10

_AMOUNTS = ("cpu_milli", "memory_mib")


class TraceNode(NamedTuple):
    name: str
    millicpus: int
    memory_bytes: int
    cards: int
    model: str


class TraceJob(NamedTuple):
    name: str
    needs: ResourceRequest
    arrives_at: float = 0.0
    seconds: float = 0.0
    user: str = ""

    @property
    def milligpus(self) -> int:
        gpu = self.needs.gpu
        return gpu.cards * (gpu.millionths or MILLION) // 1000 if gpu else 0


def read_nodes(path: str) -> list[TraceNode]:
    nodes: dict[str, TraceNode] = {}
    for row in read_rows(path, ("sn", *_AMOUNTS, "gpu"), ("model",), MAX_NODES):
        name, (millicpus, memory_bytes) = row.name("sn"), _amounts(row)
        if name in nodes:
            raise row.error("sn", f"an earlier node is also called {quoted(name)}")
        if not millicpus:
            raise row.error("cpu_milli", "a node needs some CPU")
        nodes[name] = TraceNode(name, millicpus, memory_bytes, row.whole("gpu", MAX_CARDS), row.text("model"))
    return list(nodes.values())


def read_jobs(path: str, timed: bool = False) -> list[TraceJob]:
    required = ["name", *_AMOUNTS, "num_gpu", "gpu_milli"] + ["creation_time", "deletion_time"] * timed
    rows = read_rows(path, required, ("gpu_spec", "scheduled_time", "user"), MAX_JOBS)
    return [
        TraceJob(row.name("name"), _needs(row), *(_times(row) if timed else (0.0, 0.0)), row.text("user"))
        for row in rows
    ]


def _amounts(row: Row) -> tuple[int, int]:
    return row.whole("cpu_milli", MAX_CPUS * 1000), row.whole("memory_mib", MAX_SIZE // MIB) * MIB


def _needs(row: Row) -> ResourceRequest:
    millicpus, memory_bytes = _amounts(row)
    if not (cards := row.whole("num_gpu", MAX_CARDS)):
        if row.text("gpu_milli") and row.whole("gpu_milli", 1000):
            raise row.error("num_gpu", "it is 0, but gpu_milli asks for part of a GPU")
        return ResourceRequest(millicpus=millicpus, memory_bytes=memory_bytes)
    if not (milli := row.whole("gpu_milli", 1000)):
        raise row.error("gpu_milli", "it is 0, but num_gpu asks for a GPU; a whole one is 1000")
    gpu = GpuRequest(cards=cards, millionths=milli * 1000 if milli < 1000 else None)
    models = tuple(sorted({model.strip() for model in row.text("gpu_spec").split("|")} - {""}))
    return ResourceRequest(gpu=gpu, models=models, millicpus=millicpus, memory_bytes=memory_bytes)


def _times(row: Row) -> tuple[float, float]:
    """Return when a job came, and how long it ran."""
    start = "scheduled_time" if row.text("scheduled_time") else "creation_time"
    seconds = row.seconds("deletion_time", MAX_TIME) - row.seconds(start, MAX_TIME)
    if seconds < 0:
        raise row.error("deletion_time", f"it is before {start}")
    return row.seconds("creation_time", MAX_TIME), seconds
