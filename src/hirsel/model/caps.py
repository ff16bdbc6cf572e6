"""The variables that keep frameworks within a share of a card, for jobs and pods alike."""

from __future__ import annotations

from typing import NamedTuple

from hirsel.model.units import MIB

CONTEXT_BYTES = 512 * MIB
"""A CUDA context takes 300 to 430 MiB that no framework counts towards its cap."""


class Caps(NamedTuple):
    fraction: float
    """Of the card's total, for PyTorch, whose older releases raise on being told it."""
    variables: dict[str, str]


def caps_for(share_bytes: int, total_bytes: int) -> Caps:
    cap = max(share_bytes - CONTEXT_BYTES, share_bytes // 2)
    fraction = max(int(cap / total_bytes * 10_000), 1) / 10_000
    variables = {
        "CUPY_GPU_MEMORY_LIMIT": str(cap),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(fraction),
    }
    return Caps(fraction, variables)
