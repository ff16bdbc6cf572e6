"""This module describes arrays in one form, whatever their library."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import msgspec

from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.manifest import Library


class Local(msgspec.Struct, gc=False):
    """This describes an array or tensor as this rank holds it."""

    value: Any
    """This is a plain NumPy array or a dense tensor."""
    dtype: str
    library: Library
    shape: tuple[int, ...]
    """For a shard, this is the shape of the whole array."""
    nbytes: int
    address: int
    """This is where its bytes lie in host memory, in row-major order, or 0 if they do not."""
    identity: Hashable
    """This is equal for tied arrays."""
    box: Box | None = None
    """For a shard, this is its place in the whole array."""
