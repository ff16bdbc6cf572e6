"""The wrappers around a model, and the one piece of hidden state that DDP has.

After its first step, DDP regroups the gradients into buckets in the order that they became ready. The
buckets decide the order in which three or more ranks' gradients are added, and so the last bit of each
sum. A resumed run is bit-equal only if its first step already uses the regrouped buckets.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any

from hirsel.checkpoint.state import tensors

_STATELESS_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, type)


def unwrapped(value: Any) -> tuple[Any, Any]:
    """The object without DDP or `torch.compile`, which would put prefixes on its keys; and its DDP."""
    torch, compiled, ddp = tensors.imported(), sys.modules.get("torch._dynamo.eval_frame"), None
    while torch:
        if type(value) is torch.nn.parallel.DistributedDataParallel:
            value, ddp = value.module, value
        elif type(value) is torch.nn.DataParallel:
            value = value.module
        elif compiled and isinstance(value, compiled.OptimizedModule):
            value = value._orig_mod
        else:
            break
    return value, ddp


def bucket_order(ddp: Any, ranks: int) -> list[int] | None:
    """The parameters' indices in the order of the buckets, once they are regrouped and if it matters."""
    if ddp is None or not 3 <= ddp.process_group.size() <= ranks:
        return None
    if ddp not in _orders:
        # These are PyTorch's private names. Without them the checkpoint is still right, to rounding.
        with contextlib.suppress(AttributeError, RuntimeError, KeyError):
            if ddp.reducer._rebuild_buckets():  # otherwise the next forward pass would do it
                ddp._has_rebuilt_buckets = True
            if ddp._has_rebuilt_buckets:
                index = {id(parameter): number for number, parameter in enumerate(ddp.module.parameters())}
                buckets = ddp.reducer._get_zeros_like_grad_buckets()
                _orders[ddp] = [index[id(each)] for bucket in buckets for each in bucket.parameters()]
    return _orders.get(ddp)


def obstacle_to_regrouping(ddp: Any, order: Any) -> str | None:
    """Regrouping takes a backward pass, which must have no effect on anything else."""
    parameters = list(ddp.module.parameters())
    trained = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
    if (
        not (isinstance(order, list) and all(type(index) is int for index in order))
        or sorted(order) != trained
    ):
        return "other parameters are trained now"
    if ddp.static_graph or ddp.find_unused_parameters:
        return "it has static_graph or find_unused_parameters"
    if any(getattr(hook, "__module__", None) != _STATELESS_HOOKS for hook, _ in ddp._comm_hooks):
        return "it has a communication hook that may keep state"
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks", "_in_backward_optimizers")
    if any(getattr(parameter, name, None) for parameter in parameters for name in hooks):
        return "its parameters have gradient hooks"
    if any(getattr(module, "sparse", False) is True for module in ddp.module.modules()):
        return "it has sparse gradients"
    return None


def regroup_buckets(ddp: Any, order: list[int]) -> None:
    """Show DDP a backward pass in which the gradients become ready in the saved order."""
    torch, parameters = tensors.imported(), list(ddp.module.parameters())
    if ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
        return
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        # Autograd runs the nodes that were made last first.
        device = parameters[order[0]].device
        sums = [parameters[index].sum().real.to(device, torch.float32) for index in reversed(order)]
        ddp.reducer.prepare_for_backward([])
        torch.stack(sums).sum().backward()
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
