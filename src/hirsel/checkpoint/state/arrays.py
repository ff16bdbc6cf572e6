"""This module describes, copies and hashes arrays, for NumPy and PyTorch alike."""

from __future__ import annotations

from typing import Any

import numpy as np

from hirsel.checkpoint.errors import Unstorable
from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import strides_of
from hirsel.checkpoint.format.shard import as_vote, checksum
from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.marks import Sharded, geometry_of
from hirsel.checkpoint.state import tensors
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.storage.memory import bytes_at
from hirsel.model.errors import BadRequest


def is_array(value: Any) -> bool:
    torch = tensors.imported()
    return isinstance(value, np.ndarray | Sharded) or (torch is not None and isinstance(value, torch.Tensor))


def describe(value: Any, name: str) -> Local | None:
    """Describe a dense array or tensor, or a shard of one. Return `None` for anything else."""
    try:
        if isinstance(value, np.ndarray):
            return _describe_numpy(value)
        if (torch := tensors.imported()) and isinstance(value, torch.Tensor):
            return tensors.describe(value, torch)
        if not isinstance(value, Sharded):
            return None
        shape, box = geometry_of(value)
    except (Unstorable, BadRequest) as error:
        raise Unstorable(f"cannot save {shown(name)}: {error}") from None
    if (local := describe(value.value, name)) is None or local.box is not None:
        raise Unstorable(f"cannot save {shown(name)}: Sharded takes a plain, dense array or tensor")
    local.shape, local.box, local.identity = shape, box, id(value)
    return local


def _describe_numpy(array: Any) -> Local | None:
    if type(array) is not np.ndarray and hasattr(array, "filled"):  # masked
        return None
    if (dtype := dtypes.name_of(array.dtype)) is None:
        raise Unstorable(f"arrays of type {array.dtype} hold Python objects, or have no fixed layout")
    address = array.ctypes.data if array.flags.c_contiguous else 0
    return Local(np.asarray(array), dtype, "numpy", array.shape, array.nbytes, address, id(array))


def is_writable(local: Local) -> bool:
    if local.library == "numpy":
        return bool(local.value.flags.writeable)
    return bool(local.address) or tensors.is_writable(local.value)


def over(
    data: memoryview, like: Local, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> Any:
    """Return an array of the same library and type that shares these bytes. Strides count elements."""
    strides = strides or strides_of(shape)
    if like.library != "numpy":
        return tensors.over(data, like.dtype, shape, strides)
    dtype = like.value.dtype
    return np.ndarray(shape, dtype, data, 0, tuple(stride * dtype.itemsize for stride in strides))


def copy(target: Any, source: Any, wait: bool = True) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:
        tensors.copy(target, source, wait)


def fingerprints(arrays: list[Local]) -> list[int]:
    """Return a 60-bit hash of each array, which differs between ranks if the array does."""
    on_cards = [local.value for local in arrays if local.library == "cuda" and local.nbytes]
    from_cards = iter(tensors.fingerprints(on_cards) if on_cards else ())

    def fingerprint(local: Local) -> str:
        if not local.nbytes:
            return "0"
        if local.address:
            return checksum(bytes_at(local.address, local.nbytes))
        if local.library == "cuda":
            return next(from_cards)
        data = memoryview(bytearray(local.nbytes))
        copy(over(data, local, local.shape), local.value)
        return checksum(data)

    return [as_vote(fingerprint(local)) for local in arrays]
