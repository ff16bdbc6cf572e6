"""This module holds every use of PyTorch's private names, which any of its releases may change.

Jobs bring their own PyTorch, so no pin protects this code. `tests/checkpoint/test_torch_internals.py` fails
when one of these names disappears from the release that the tests run against.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

_DTENSOR_PACKAGES = ("torch.distributed.tensor", "torch.distributed._tensor")
"""Before PyTorch 2.5, the first of these exists but only the second has DTensor."""
_FSDP2_PACKAGES = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")
"""FSDP2 is in the second of these before PyTorch 2.6."""
_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)
_STATE_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks", "_in_backward_optimizers")
_STATELESS_COMM_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"


def dtensor_package() -> Any:
    """Return the package that has DTensor, or `None` if the program has not imported it."""
    for name in _DTENSOR_PACKAGES:
        if hasattr(package := sys.modules.get(name), "DTensor"):
            return package
    return None


def shard_geometry(shape: tuple[int, ...], mesh: Any, placements: Any) -> Any:
    """Return the shape of this rank's shard of a DTensor, and its offset in the whole."""
    utils = importlib.import_module(f"{dtensor_package().__name__}._utils")
    return utils.compute_local_shape_and_global_offset(shape, mesh, placements)


def local_shard(dtensor: Any) -> Any:
    """Return this rank's shard, once any collective that produces it has finished."""
    part = dtensor._local_tensor
    return part.trigger_wait() if hasattr(part, "trigger_wait") else part


def storage_id(tensor: Any) -> Any:
    """Return a number that tensors share if they share a storage, even an empty one."""
    return tensor.untyped_storage()._cdata


def uncoalesced_parts(sparse: Any) -> tuple[Any, Any]:
    """Return a COO tensor's indices and values. The public methods refuse one that is not coalesced."""
    return sparse._indices(), sparse._values()


def quantized(torch: Any, integers: Any, scale: Any, zero: Any, axis: int | None = None) -> Any:
    """Build a quantized tensor from its integers, with a scale for each channel if `axis` is given."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero, axis)


def store_of(group: Any) -> Any:
    """Return the key-value store through which a process group's ranks met."""
    return sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)


def uncompiled(value: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or `None` if the value is no such wrapper."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return value._orig_mod if frames and isinstance(value, frames.OptimizedModule) else None


def loads_in_place(model: Any) -> bool:
    """Say whether loading a module does nothing more than fill the tensors that `state_dict()` gives."""
    for module in model.modules():
        hooks = (getattr(h, "hook", h) for table in _STATE_HOOKS for h in getattr(module, table).values())
        if not _has_default_methods(module.__class__) or not all(map(_is_from_fsdp2, hooks)):
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _has_default_methods(kind: type) -> bool:
    origins = (getattr(getattr(kind, method), "__module__", "") for method in _STATE_METHODS)
    return all(origin in ("torch.nn.modules.module", "torch.nn.modules.batchnorm") for origin in origins)


def _is_from_fsdp2(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FSDP2_PACKAGES)


def has_gradient_hooks(parameter: Any) -> bool:
    return any(getattr(parameter, name, None) for name in _GRADIENT_HOOKS)


def has_stateful_comm_hook(ddp: Any) -> bool:
    """Say whether DDP has a communication hook other than those of PyTorch's that keep no state."""
    return any(getattr(hook, "__module__", None) != _STATELESS_COMM_HOOKS for hook, _ in ddp._comm_hooks)


def rebuild_buckets(ddp: Any) -> bool:
    """Regroup DDP's buckets if its next forward pass would, and say whether they are now regrouped."""
    if not ddp._has_rebuilt_buckets:
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    return bool(ddp._has_rebuilt_buckets)


def bucketed_parameters(ddp: Any) -> list[Any]:
    """Return DDP's parameters in the order of its buckets."""
    return [each for bucket in ddp.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()]


def run_backward(ddp: Any, loss: Any) -> None:
    """Run a backward pass that DDP's reducer observes, although DDP ran no forward pass."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    loss.backward()
