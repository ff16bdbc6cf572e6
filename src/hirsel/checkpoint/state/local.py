"""An array or tensor as this rank holds it, described in the same words whatever its library."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import msgspec

from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.manifest import Library


class Local(msgspec.Struct, gc=False):
    value: Any
    """A plain NumPy array or dense tensor."""
    dtype: str
    library: Library
    shape: tuple[int, ...]
    """Of the whole array, if this is a shard."""
    nbytes: int
    address: int
    """Where its bytes lie in host memory, in row-major order; 0 if they do not."""
    identity: Hashable
    """Equal for tied arrays."""
    box: Box | None = None
    """Its place in the whole array, if it is a shard."""
