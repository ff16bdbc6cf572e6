"""This module lists and sets what PyTorch's objects hold outside their `state_dict()`."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from hirsel.checkpoint.format.tree import child, members
from hirsel.checkpoint.state import instances, tensors, torch_internals, zero
from hirsel.checkpoint.state.caching import per_class
from hirsel.checkpoint.state.generators import generator_of, is_subclassed
from hirsel.checkpoint.state.modules import Node
from hirsel.checkpoint.state.wrappers import is_optimizer_or_scheduler

GRADIENT, DATA, HOOKS = "grad", "data", "<hooks>"
STRIDES = "<strides>"
EMPTY = "<empty>"
"""Under this key, a module that training added lists its parts that are `None`, such as a missing bias."""
_PROPERTIES = (GRADIENT, DATA, "requires_grad", "training")
_MOST_PARTS = 64
"""A longer list in an object is taken to hold data, and is not searched for modules."""
Role = Literal[
    "module", "buffers", "parameter", "optimized", "ddp", "optimizer", "scheduler", "scaler", "generator"
]


class Unsavable:
    """This stands for state that is there, and that only its library could rebuild."""


class Holder(msgspec.Struct, gc=False):
    """A holder is one set of attributes, of an object in the state or of something within that object."""

    role: Role
    path: str
    owner: Any

    @property
    def id(self) -> str:
        return f"{self.role} {self.path}"


def is_trained(value: Any) -> bool:
    """Say whether an array is a tensor that may gather a gradient."""
    if getattr(value, "requires_grad", False):
        return bool(value.is_leaf)
    return type(value).__name__ == "Parameter"


def is_optimizer(value: Any) -> bool:
    torch = tensors.imported()
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def kind_of(value: Any) -> str:
    """Name an object's class. `ZeroRedundancyOptimizer` only divides the work of another."""
    return type(getattr(value, "optim", value) if zero.is_zero(value) else value).__name__


def holders_of(root: Any, nodes: list[Node]) -> Iterator[Holder]:
    if not nodes and type(root).__name__ != "Parameter" and is_subclassed(root):
        yield Holder("generator", "", root)
    if (torch := tensors.imported()) is None:
        return
    for node in nodes:
        yield Holder("module", node.path, node.module)
        if torch_internals.transient(node.module):
            yield Holder("buffers", node.path, node.module)
        if node.ddp is not None:
            yield Holder("ddp", node.path, node.ddp)
        for key, parameter in torch_internals.tables(node.module)["parameter"].items():
            if parameter is not None:
                yield Holder("parameter", child(node.path, key), parameter)
    if isinstance(root, torch.Tensor):
        yield Holder("parameter", "", root)
    elif is_optimizer(root):
        yield Holder("optimizer", "", root)
        for key, inner in vars(root).items():
            if is_optimizer(inner) and inner.state is root.state:  # the root is only a wrapper around it
                yield Holder("optimizer", key, inner)
        for index, parameter in enumerate(each for group in root.param_groups for each in group["params"]):
            yield Holder("optimized", f"params.{index}", parameter)
    elif isinstance(root, torch.optim.lr_scheduler.LRScheduler):
        yield Holder("scheduler", "", root)
    elif any(kind.__name__ == "GradScaler" for kind in type(root).__mro__):  # its package has changed
        yield Holder("scaler", "", root)


def values_of(holder: Holder) -> dict[str, Any]:
    owner = holder.owner
    match holder.role:
        case "module":
            found = torch_internals.own_attributes(owner) | {"training": owner.training}
            for key in [key for key, each in found.items() if _may_hold_loader(type(each))]:
                found |= _loaders_generators(key, found[key])
            if torch_internals.has_unreduced_gradients(owner):
                found["<gradients that FSDP has not reduced>"] = Unsavable()
        case "buffers":
            buffers = torch_internals.tables(owner)["buffer"]
            return {key: buffers[key] for key in sorted(torch_internals.transient(owner)) if key in buffers}
        case "parameter" | "optimized":
            found = torch_internals.own_attributes(owner) | {"requires_grad": owner.requires_grad}
            if owner.is_leaf and owner.grad is not None:
                found[GRADIENT] = owner.grad
            if holder.role == "optimized" and owner.requires_grad and not tensors.is_lazy(owner):
                found[DATA] = owner.detach()
        case "ddp":
            found = {"require_forward_param_sync": owner.require_forward_param_sync}
            return found | ({"<communication hook>": Unsavable()} if _has_hook_state(owner) else {})
        case "optimizer":
            found = {
                key: each
                for key, each in torch_internals.own_attributes(owner).items()
                if not (is_optimizer(each) and each.state is owner.state)
            }
        case "scheduler":
            rules = enumerate(getattr(owner, "lr_lambdas", ()))
            found = {f"lr_lambdas.{index}": rule for index, rule in rules if instances.is_code(rule)}
            return found | {"optimizer": getattr(owner, "optimizer", None)}
        case "generator":  # the state of a `random.Random` has its `gauss_next`
            return {key: each for key, each in instances.attributes_of(owner).items() if key != "gauss_next"}
        case "scaler":
            return {"<step before update()>": Unsavable()} if torch_internals.awaits_update(owner) else {}
    if hooks := torch_internals.hooks_of(owner):
        found[HOOKS] = _summary(hooks)
    return found


@per_class
def _is_loader_or_sampler(kind: type) -> bool:
    data = tensors.imported().utils.data
    return issubclass(kind, data.DataLoader | data.Sampler)


@per_class
def _may_hold_loader(kind: type) -> bool:
    return kind in (list, dict) or _is_loader_or_sampler(kind)


def _loaders_generators(name: str, value: Any) -> dict[str, Any]:
    """Return the generators of a loader or a sampler, or of those in a short list or dict, by their paths."""
    if type(value) in (list, dict):
        items = members(value) if len(value) <= _MOST_PARTS else ()
        queue = [(child(name, key), each) for key, each in items if _is_loader_or_sampler(type(each))]
    else:
        queue = [(name, value)]
    found, seen = {}, set()
    for path, each in queue:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if generator_of(each):
            found[path] = each
        elif _is_loader_or_sampler(type(each)):
            queue += [(child(path, key), part) for key, part in instances.attributes_of(each).items()]
    return found


def _summary(hooks: list[Any]) -> int:
    """Return a number that tells sets of hooks apart, and is the same in every process."""
    return zlib.crc32(ascii(list(map(instances.code_sign, hooks))).encode())


def has_hooks(module: Any, outline: str) -> bool:
    """Say whether a module has the hooks that were saved with this outline. An empty one stands for none."""
    return outline == (str(_summary(hooks)) if (hooks := torch_internals.hooks_of(module)) else "")


def parts_within(value: Any) -> dict[str, Any]:
    """Return the modules and optimizers of one of the program's own objects, by the keys they are given."""
    if (torch := tensors.imported()) is None or is_optimizer_or_scheduler(value):
        return {}
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    found = {}
    for key, item in ({} if isinstance(value, kinds) else instances.attributes_of(value)).items():
        is_short = type(item) in (list, tuple, dict) and len(item) <= _MOST_PARTS
        for inner, each in members(item) if is_short else [("", item)]:
            if issubclass(type(each), kinds):
                found[f"<{child(key, inner) if is_short else key}>"] = each
    return found


def _has_hook_state(ddp: Any) -> bool:
    group = tensors.imported().distributed.ProcessGroup
    return any(not isinstance(each, group | None) for each in torch_internals.comm_hook_states(ddp))


def put(holder: Holder, key: str, value: Any) -> None:
    """Set an attribute, or remove it if the value is `msgspec.UNSET`."""
    owner = holder.owner
    if holder.role == "buffers":
        if value is not msgspec.UNSET:
            owner.register_buffer(key, value, persistent=False)
        elif hasattr(owner, key):
            delattr(owner, key)
    elif holder.role == "generator" and value is not msgspec.UNSET:
        instances.refill(owner, None, {key: value})
    elif key in _PROPERTIES and hasattr(owner, key) and key not in vars(owner):
        setattr(owner, key, None if value is msgspec.UNSET else value)
    elif value is msgspec.UNSET:
        vars(owner).pop(key, None)
    else:
        vars(owner)[key] = value


def buffers_holder(holder: Holder) -> Holder:
    """Return the holder of a module's non-persistent buffers, although it may have none yet."""
    return Holder("buffers", holder.path, holder.owner)
