"""This module handles dense tensors and DTensors. It uses PyTorch only once the program has imported it.

No tensor is ever viewed with `.numpy()`: that refuses some types, and leaves the storage unresizable.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any

from hirsel.checkpoint.errors import Unstorable
from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.shard import checksum
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.state.torch_internals import dtensor_package, local_shard, shard_geometry, storage_id

_FOLD = 1024


def imported() -> Any:
    """Return the `torch` module if the program has imported it, or else `None`."""
    return sys.modules.get("torch")


@functools.cache
def _type_names() -> dict[Any, str]:
    return {getattr(imported(), name): name for name in dtypes.KNOWN if hasattr(imported(), name)}


def is_distributed(value: Any) -> bool:
    package = dtensor_package()
    return package is not None and isinstance(value, package.DTensor)


def is_lazy(value: Any) -> bool:
    """Say whether a value is a tensor that has yet to be given its shape."""
    torch = imported()
    return bool(torch and isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value))


def describe(tensor: Any, torch: Any) -> Local | None:
    """Describe a tensor. Return `None` if it is not dense, or its type has no fixed name."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if is_distributed(tensor):
            return _describe_distributed(tensor, torch)
        if torch.nn.parameter.is_lazy(tensor):
            raise Unstorable("it is a lazy parameter that has no shape yet")
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unstorable(f"it is a {kind.__name__}, which keeps its data in a way of its own")
    dtype = _type_names().get(tensor.dtype)
    if dtype is None or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    shape, address = tuple(tensor.shape), tensor.data_ptr()
    if tensor.is_cpu and address and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return Local(tensor, dtype, "torch", shape, tensor.nbytes, address, (address, dtype, shape))
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().size()):
        raise Unstorable("it holds no data: it is on the meta device, or its storage was freed")
    view = (tensor.device, dtype, shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    identity = (address or id(tensor), *view)
    return Local(tensor, dtype, "torch" if tensor.is_cpu else "cuda", shape, tensor.nbytes, 0, identity)


def _describe_distributed(tensor: Any, torch: Any) -> Local | None:
    part = local_shard(tensor)
    if (local := describe(part, torch)) is None:
        return None
    local.shape = tuple(tensor.shape)
    local.box = box_of(local.shape, tensor.device_mesh, tuple(tensor.placements))
    if local.box.volume and local.box.shape != tuple(part.shape):
        raise Unstorable(f"its local shape is {tuple(part.shape)}, but its placements give {local.box.shape}")
    # An empty shard has no address, and ties must look the same on every rank.
    local.identity = (storage_id(part), part.storage_offset(), local.dtype, local.shape, local.box)
    return local


def box_of(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> Box:
    return _box_of(shape, mesh, placements, tuple(mesh.get_coordinate() or ()))


@functools.lru_cache(maxsize=1024)
def _box_of(
    shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...], coordinate: tuple[int, ...]
) -> Box:
    if any(placement.is_partial() for placement in placements):
        raise Unstorable("it is a DTensor with a Partial placement; redistribute it first")
    nothing = Box((0,) * len(shape), (0,) * len(shape))
    if not coordinate:
        return nothing
    size, start = shard_geometry(shape, mesh, placements)
    return nothing if 0 in size else Box(tuple(start), tuple(size))


def over(data: memoryview, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Return a tensor that shares these bytes."""
    return imported().frombuffer(data, dtype=getattr(imported(), dtype)).as_strided(shape, strides)


def copy(target: Any, source: Any, wait: bool = True) -> None:
    with imported().inference_mode():  # the one mode in which any tensor may be written
        target.copy_(source, non_blocking=not wait)


def is_writable(tensor: Any) -> bool:
    return all(stride or length < 2 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def synchronize(tensors: Iterable[Any]) -> None:
    """Wait for every stream of their cards."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        imported().cuda.synchronize(device)


def usual_card() -> int | None:
    """Return the card that this rank works on, even if it never called `set_device`."""
    cuda = imported().cuda
    if not cuda.is_available():
        return None
    cards = [cuda.current_device(), *range(cuda.device_count())]
    return int(next((card for card in cards if cuda.memory_reserved(card)), cards[0]))


def fingerprints(tensors: list[Any]) -> list[str]:
    """Return checksums of tensors on a card, from the sums of their words by row and by column.

    Copying whole tensors to the host only to compare them would undo the gain of splitting the writing.
    """
    torch, folded = imported(), []
    for tensor in tensors:
        data = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        data = data.as_strided((data.numel(),), (1,)).view(torch.uint8)
        if data.storage_offset() % 4:
            data = data.clone()
        whole = len(data) - len(data) % (4 * _FOLD)
        words = data[:whole].view(torch.int32).view(-1, _FOLD)
        sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1) if whole]
        folded.append(torch.cat([*sums, data[whole:]]))
    return [checksum(each.cpu().numpy().data) for each in folded]


def pin(address: int, size: int, card: Any) -> bool:
    """Let cards copy straight into host memory. Where that is refused, copies are only slower.

    `card` is one that this rank uses. CUDA's calls open a context on the thread's current card, and that is
    another rank's card if the program never called `set_device`.
    """
    torch = imported()
    with torch.cuda.device(card):
        if int(torch.cuda.cudart().cudaHostRegister(address, size, 1)) == 0:  # 1: for every card
            return True
        # CUDA would report the refusal again at the program's next kernel, so spend it on one here.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=card)
    return False


def unpin(address: int, card: Any) -> None:
    cuda = imported().cuda
    with cuda.device(card):
        cuda.cudart().cudaHostUnregister(address)
