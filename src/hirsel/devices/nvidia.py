"""This module knows how NVIDIA's cards, and the simulated ones that stand in for them, are given to a job.

Their cards carry no `Binding`. CUDA's numbers depend on the node's other cards, and NVIDIA's container
runtime finds the device files by itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hirsel.model.gpus.cards import Card, cuda_uuid
from hirsel.model.gpus.memory_caps import Caps
from hirsel.model.gpus.vendors import Vendor

CUDA_VARIABLE, CONTAINER_VARIABLE = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"
NVIDIA = Vendor("nvidia", (CUDA_VARIABLE, CONTAINER_VARIABLE), device_type="cuda")


def is_nvidia(card: Card) -> bool:
    return card.vendor == NVIDIA.name


def is_nvidia_uuid(uuid: str) -> bool:
    return uuid.startswith(("GPU-", "MIG-"))


def rank_variables(uuids: Sequence[str], cards: Mapping[str, Card]) -> dict[str, str]:
    """Return the variables that show a rank these cards, or this MIG instance."""
    numbers = [card.cuda_index if (card := cards.get(uuid)) else None for uuid in uuids]
    if None in numbers:
        return NVIDIA.showing(uuids) | {CUDA_VARIABLE: ",".join(map(cuda_uuid, uuids))}
    # Numbers are better where they are certain, because some programs call int() on each entry.
    numbered = {CUDA_VARIABLE: ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return NVIDIA.showing(uuids) | numbered


def container_variables(devices: str, caps: Caps | None, cap_torch: bool) -> dict[str, str]:
    """Return the variables that have NVIDIA's runtime give a container these devices, and cap its use."""
    variables = {CONTAINER_VARIABLE: devices} | (caps.variables if caps else {})
    if caps and cap_torch:
        variables["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{caps.fraction:g}"
    return variables


def cap_variables(caps: Caps, submitted: Mapping[bytes, bytes]) -> dict[str, str]:
    """Return the defaults that keep CUDA's frameworks within a rank's share."""
    variables = dict(caps.variables)
    if b"XLA_CLIENT_MEM_FRACTION" in submitted:  # JAX raises if it finds both
        del variables["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    return variables
