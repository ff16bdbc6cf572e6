"""This module orders an MPI rank's cores: those near its card, and whole cores before second threads."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping

from hirsel.home.layout import sysfs_root
from hirsel.model.gpus.cards import Card
from hirsel.model.messages import Start
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.protocol import RankSetup


def prefer_cores(
    start: Start, setups: Mapping[int, RankSetup], cards: Mapping[str, Card], millicpus: int
) -> None:
    """Set each rank's preferred cores. `millicpus` is what the node offers.

    Ranks that may have to share cores are not pinned, and yield when idle.
    """
    usable = sorted(os.sched_getaffinity(0))
    for rank, setup in setups.items():
        place = start.places[rank]
        if millicpus > 1000 * len(usable) or place.millicpus < 1000:
            add_default(setup.env, b"OMPI_MCA_mpi_yield_when_idle", b"1")
            continue
        card = cards.get(place.leases[0].card_uuid) if place.leases else None
        near = _cpus(f"bus/pci/devices/{card.pci_address}/local_cpulist") if card else frozenset()
        setup.cores = tuple(sorted(usable, key=lambda cpu: (cpu not in near, _thread_number(cpu))))


def _thread_number(cpu: int) -> int:
    return sum(other < cpu for other in _cpus(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))


@functools.cache
def _cpus(path: str) -> frozenset[int]:
    """Read a list such as `0-3,8`, or nothing if the kernel does not say."""
    with contextlib.suppress(OSError, ValueError), open(f"{sysfs_root()}/{path}") as file:
        spans = [part.split("-") for part in file.read().strip().split(",")]
        return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
    return frozenset()
