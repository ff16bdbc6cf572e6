"""This module unwraps models, and saves and restores the one piece of hidden state that DDP has.

After its first step, DDP regroups the gradients into buckets in the order that they became ready. The
buckets decide the order in which three or more ranks' gradients are added, and so the last bit of each
sum. A resumed run is bit-equal only if its first step already uses the regrouped buckets.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from hirsel.checkpoint.state import tensors, torch_internals

_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def is_stateful(value: Any) -> bool:
    # A dict whose keys are also attributes may raise `KeyError` for any other name, or make that key.
    holder = type(value) if isinstance(value, dict) else value
    methods = (getattr(holder, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, type)


def is_optimizer_or_scheduler(value: Any) -> bool:
    torch = tensors.imported()
    return bool(torch) and isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def wrapped_by(value: Any) -> tuple[Any, str] | None:
    """Return the module in a wrapper, and what the wrapper adds to its keys. Return `None` for any other."""
    if (torch := tensors.imported()) is None or not isinstance(value, torch.nn.Module):
        return None
    if isinstance(value, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        has_more = sum(map(len, torch_internals.tables(value).values())) > 1  # as a subclass may
        return None if has_more else (value.module, "module")
    return torch_internals.wrapped_by(value)


def unwrapped(value: Any) -> tuple[Any, Any]:
    """Return the object without DDP or `torch.compile`, which would prefix its keys, and its DDP if any."""
    ddp = None
    while (step := wrapped_by(value)) and step[1]:
        if isinstance(value, tensors.imported().nn.parallel.DistributedDataParallel):
            ddp = value
        value = step[0]
    return value, ddp


def bucket_order(ddp: Any, ranks: int) -> list[int] | None:
    """Return the parameters' indices in the buckets' order, once they are regrouped and if it matters."""
    if ddp is None or not 3 <= ddp.process_group.size() <= ranks:
        return None
    if ddp not in _orders:
        # Without PyTorch's private names the checkpoint is still right, to rounding.
        with contextlib.suppress(AttributeError, RuntimeError, KeyError):
            if torch_internals.rebuild_buckets(ddp):
                index = {id(parameter): number for number, parameter in enumerate(ddp.module.parameters())}
                _orders[ddp] = [index[id(each)] for each in torch_internals.bucketed_parameters(ddp)]
    return _orders.get(ddp)


def obstacle_to_regrouping(ddp: Any, order: Any) -> str | None:
    """Say why the buckets cannot be regrouped. That takes a backward pass, which must affect nothing else."""
    parameters = list(ddp.module.parameters())
    trained = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
    if (
        not (isinstance(order, list) and all(type(index) is int for index in order))
        or sorted(order) != trained
    ):
        return "other parameters are trained now"
    if ddp.static_graph or ddp.find_unused_parameters:
        return "it has static_graph or find_unused_parameters"
    if torch_internals.has_stateful_comm_hook(ddp):
        return "it has a communication hook that may keep state"
    if any(map(torch_internals.has_gradient_hooks, parameters)):
        return "its parameters have gradient hooks"
    if any(getattr(module, "sparse", False) is True for module in ddp.module.modules()):
        return "it has sparse gradients"
    return None


def regroup_buckets(ddp: Any, order: list[int]) -> None:
    """Show DDP a backward pass in which the gradients become ready in the saved order."""
    torch, parameters = tensors.imported(), list(ddp.module.parameters())
    if torch_internals.rebuild_buckets(ddp):
        return
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        # Autograd runs the nodes that were made last first.
        device = parameters[order[0]].device
        sums = [parameters[index].sum().real.to(device, torch.float32) for index in reversed(order)]
        torch_internals.run_backward(ddp, torch.stack(sums).sum())
    torch_internals.rebuild_buckets(ddp)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
