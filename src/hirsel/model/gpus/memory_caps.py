"""The cap that keeps frameworks within a share of a card, and the use at which a share is overrun.

Both follow from one allowance for the memory that no framework counts, so a process that keeps to its cap
never reaches the limit.
"""

from __future__ import annotations

from typing import NamedTuple

from hirsel.model.units import GIB, MIB

_LEAST_CONTEXT_BYTES = 512 * MIB
_CONTEXT_STEP_BYTES, _CARD_STEP_BYTES = 64 * MIB, 16 * GIB
_MARGIN_BYTES = 256 * MIB


class Caps(NamedTuple):
    """This is a share's cap, in the forms that frameworks take."""

    size: int
    fraction: float
    """The cap as a part of the card's total, for PyTorch, whose older releases raise on being told it."""

    @property
    def variables(self) -> dict[str, str]:
        return {
            "CUPY_GPU_MEMORY_LIMIT": str(self.size),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": str(self.fraction),
        }


def allowance_bytes(total_bytes: int, gang: bool = False) -> int:
    """Return the memory that a process is expected to hold outside its framework's allocator.

    A CUDA context grows with the card's multiprocessors, and so roughly with its memory: published readings
    are 501 MiB on an A100 and up to 689 MiB on an H100. A rank of a gang gets as much again for NCCL.
    """
    steps = -(-total_bytes // _CARD_STEP_BYTES)
    return (_LEAST_CONTEXT_BYTES + steps * _CONTEXT_STEP_BYTES) * (2 if gang else 1)


def cap_bytes(share_bytes: int, total_bytes: int, gang: bool = False) -> int:
    """Return what a framework may allocate: the share less the allowance, but at least half the share."""
    return max(share_bytes - allowance_bytes(total_bytes, gang), share_bytes // 2)


def limit_bytes(share_bytes: int, total_bytes: int, gang: bool = False) -> int:
    """Return the most that the driver may show for a share before that counts as an overrun."""
    expected = cap_bytes(share_bytes, total_bytes, gang) + allowance_bytes(total_bytes, gang)
    return expected + _MARGIN_BYTES * (2 if gang else 1)


def caps_for(share_bytes: int, total_bytes: int, gang: bool = False) -> Caps:
    cap = cap_bytes(share_bytes, total_bytes, gang)
    return Caps(cap, max(int(cap / total_bytes * 10_000), 1) / 10_000)
