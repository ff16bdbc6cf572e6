"""This module holds every use of PyTorch's private names, which any of its releases may change.

Jobs bring their own PyTorch, so no pin protects this code. `tests/checkpoint/test_torch_internals.py` fails
when one of these names disappears from the release that the tests run against.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from hirsel.checkpoint.state.caching import per_class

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
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_BOOKKEEPING = (
    *("__composable", "_dynamo", "_torchdynamo", "_is_torch_compile", "_compiled_call_impl", "_fsdp"),
    *("_flat_weight_refs", "_optimizer_", "_warned_", "_zero_grad_profile_name", "_need_device_dtype_check"),
)
"""PyTorch puts attributes that begin with these on objects. They change no result."""
_OF_FRAMEWORKS = {
    "LightningModule": (
        *("_trainer", "_fabric", "_fabric_optimizers", "_device", "_current_fx_name", "_metric_attributes"),
        "_compiler_ctx",
    ),
    "AcceleratedOptimizer": ("accelerator_state", "gradient_state"),
    "Metric": ("_device",),
}
"""By class, these attributes tie an object to the process that trains it."""
_SELF_CONTAINED = ("torch.distributed.", "torch.jit.", "torch.fx.")
"""The attributes of these packages' classes describe the process, and not the training."""
_COMPILED = "_orig_mod"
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


def uncompiled_key(key: Any) -> Any:
    return key.replace(f"{_COMPILED}.", "") if isinstance(key, str) else key


def wrapped_by(module: Any) -> tuple[Any, str] | None:
    """Return what `torch.compile` or activation checkpointing wrapped, and what that adds to its keys."""
    if (inner := uncompiled(module)) is not None:
        return inner, _COMPILED
    children = module._modules
    return (children["_checkpoint_wrapped_module"], "") if "_checkpoint_wrapped_module" in children else None


def tables(module: Any) -> dict[str, Any]:
    """Return the dicts in which a module keeps its own parts, also those that are `None`."""
    return {"module": module._modules, "parameter": module._parameters, "buffer": module._buffers}


def transient(module: Any) -> Any:
    """Return the names of the buffers that `state_dict()` leaves out."""
    return module._non_persistent_buffers_set


def is_module_state(mapping: Any) -> bool:
    return "_metadata" in getattr(mapping, "__dict__", ())


def own_attributes(value: Any) -> dict[str, Any]:
    """Return what a program or a subclass has put on a module, a tensor or an optimizer."""
    if not (attributes := vars(value)) or (stock := _stock_attributes(type(value))) is None:
        return {}
    return {k: v for k, v in attributes.items() if k not in stock and not k.startswith(_BOOKKEEPING)}


@per_class
def _stock_attributes(kind: type) -> frozenset[str] | None:
    torch = sys.modules["torch"]
    classes = [each for each in kind.__mro__ if not each.__name__.startswith("FSDP")]  # FSDP2 only mixes in
    if any(each.__module__.startswith(_SELF_CONTAINED) for each in classes):
        return None
    ties = frozenset(name for each in classes for name in _OF_FRAMEWORKS.get(each.__name__, ()))
    if issubclass(kind, torch.nn.Module):
        return ties.union(vars(torch.nn.Module()))
    is_optimizer = issubclass(kind, torch.optim.Optimizer)
    return ties.union(("state", "param_groups", "step", "_opt_called") if is_optimizer else ())


def hooks_of(value: Any) -> list[Any]:
    """Return the hooks that run with a module's passes, a tensor's gradient or an optimizer's step."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        found = [value._backward_hooks, value._post_accumulate_grad_hooks]
    else:
        names = _MODULE_HOOKS if isinstance(value, torch.nn.Module) else _OPTIMIZER_HOOKS
        found = list(map(vars(value).get, names))
    hooks = [hook for table in found if table for hook in table.values()]
    # A lazy module's own hook goes at its first pass.
    return hooks and [hook for hook in hooks if getattr(hook, "__name__", "") != "_infer_parameters"]


def version(tensor: Any) -> int:
    """Return a number that rises whenever the tensor is written in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def awaits_update(scaler: Any) -> bool:
    """Say whether a GradScaler has unscaled or stepped since its last `update()`."""
    return bool(getattr(scaler, "_per_optimizer_states", None))


def has_unreduced_gradients(module: Any) -> bool:
    """Say whether FSDP2 keeps gradients of this module to itself, as it does while they are not synced."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return any(
        each.unsharded_accumulated_grad is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for group in filter(None, groups)
        for each in group.fsdp_params
    )


def comm_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def loads_in_place(model: Any) -> bool:
    """Say whether loading a module does nothing more than fill the tensors that `state_dict()` gives."""
    for module in model.modules():
        hooks = (getattr(h, "hook", h) for table in _STATE_HOOKS for h in getattr(module, table).values())
        if not _has_default_methods(module.__class__) or not all(map(_is_from_fsdp2, hooks)):
            return False
    return True


@per_class
def _has_default_methods(kind: type) -> bool:
    origins = (getattr(getattr(kind, method), "__module__", "") for method in _STATE_METHODS)
    return all(origin in ("torch.nn.modules.module", "torch.nn.modules.batchnorm") for origin in origins)


def _is_from_fsdp2(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FSDP2_PACKAGES)


def has_workers(loader: Any) -> bool:
    """Say whether a `DataLoader` with persistent workers has started them."""
    return loader._iterator is not None


def end_workers(loader: Any) -> None:
    loader._iterator = None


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
