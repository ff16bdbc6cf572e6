"""This module restores objects that have `load_state_dict()`: modules, optimizers, and all the rest."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from hirsel.checkpoint.errors import Mismatch, some, warn
from hirsel.checkpoint.format.tree import ArrayRef, ObjectRef, child, is_named_tuple, members, rebuilt, shown
from hirsel.checkpoint.loading.arrays import template_of
from hirsel.checkpoint.loading.changes import ready
from hirsel.checkpoint.state import arrays, instances, tensors, torch_internals, wrappers

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher

_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def restore(matcher: Matcher, saved: ObjectRef, live: Any, name: str) -> None:
    (live, ddp), torch = wrappers.unwrapped(live), tensors.imported()
    if torch and isinstance(live, torch.optim.Optimizer) and _is_optimizer_state(saved.state):
        _optimizer(matcher, saved.state, live, name)
    elif torch and isinstance(live, torch.nn.Module) and isinstance(saved.state, dict):
        _module(matcher, saved.state, live, name)
    else:
        now = live.state_dict()
        _check_arrays_were_saved(saved.state, now, name)
        make = matcher.new(saved.state, now, name)
        matcher.changes.risky(name, make, live.load_state_dict, lambda: copied(live.state_dict()))
    if ddp is not None and saved.extra is not None and matcher.same_ranks:
        _buckets(matcher, ddp, saved.extra, name)


def _check_arrays_were_saved(saved: Any, now: Any, name: str) -> None:
    """The checkpoint may hold more than a fresh object does, but not less."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for key, item in now.items():
            if key in saved:
                _check_arrays_were_saved(saved[key], item, child(name, key))
            elif arrays.is_array(item):
                raise Mismatch(f"{shown(child(name, key))} is not in the checkpoint")


def copied(state: Any, to_host: bool = False) -> Any:
    """Copy only arrays and containers, since a live object within is restored in its own right."""
    if (torch := tensors.imported()) and isinstance(state, torch.Tensor):
        if torch.nn.parameter.is_lazy(state):
            return state
        stays = not to_host or tensors.is_distributed(state)
        return state.detach().clone() if stays else state.detach().to("cpu", copy=True)
    if instances.is_code(state) or wrappers.is_stateful(state):
        return state
    if instances.holds_data(type(state)):
        parts = (instances.content_of(state), instances.attributes_of(state))
        return instances.build(type(state), *(copied(part, to_host) for part in parts))
    if not (inner := {key: copied(item, to_host) for key, item in members(state)}):
        return copy.deepcopy(state)
    if isinstance(state, tuple) and not is_named_tuple(state):  # `torch.Size` keeps its type
        return type(state)(inner.values())
    return rebuilt(state, inner)


def _module(matcher: Matcher, saved: dict[Any, Any], live: Any, name: str) -> None:
    now = live.state_dict()
    if torch_internals.loads_in_place(live) and all(isinstance(item, ArrayRef) for item in saved.values()):
        check_keys(name, [key for key in now if key not in saved], [key for key in saved if key not in now])
        for key, item in saved.items():
            if (local := template_of(now[key], where := child(name, key))) is None:
                raise Mismatch(f"{shown(where)} was saved as a dense tensor, and is not one now")
            if obstacle := matcher.arrays.fill(item, local, now[key], where):
                raise Mismatch(f"{shown(where)} {obstacle}")
        return
    # Its own code decides which keys and shapes it takes. A silent cast would hide a changed model.
    makes = {}
    for key, item in saved.items():
        local = template_of(now.get(key), where := child(name, key)) if isinstance(item, ArrayRef) else None
        if local and local.dtype != (dtype := matcher.arrays.entry(item).dtype):
            raise Mismatch(f"{shown(where)} has the type {local.dtype}, but was saved as {dtype}")
        if local and local.box is None:  # by way of the host, or the card would hold the model twice
            makes[key] = matcher.arrays.new(item, tensors.imported().empty(0), where)
        else:
            makes[key] = matcher.new(item, now.get(key), where)

    def make() -> Any:
        state = copy.copy(now)  # with its `_metadata`, which holds each module's version
        state.clear()
        state.update((key, make()) for key, make in makes.items())
        return state

    matcher.changes.risky(name, make, live.load_state_dict, lambda: copied(live.state_dict(), to_host=True))


def check_keys(name: str, added: list[Any], removed: list[Any]) -> None:
    problems = [
        f"{some([shown(child(name, key)) for key in keys])} {'is' if len(keys) == 1 else 'are'} {where}"
        for keys, where in (
            (added, "not in the checkpoint"),
            (removed, "in the checkpoint, but not in the state"),
        )
        if keys
    ]
    if problems:
        raise Mismatch("; ".join(problems))


def _is_optimizer_state(saved: Any) -> bool:
    if not isinstance(saved, dict) or not isinstance(saved.get("state"), dict):
        return False
    groups = saved.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)


def _optimizer(matcher: Matcher, saved: dict[str, Any], live: Any, name: str) -> None:
    """A fresh optimizer has no state to fill, so each tensor is built after its parameter."""
    now, then = (
        [len(group["params"]) for group in groups] for groups in (live.param_groups, saved["param_groups"])
    )
    if now != then:
        raise Mismatch(f"{shown(name)} has groups of {now} parameters, but was saved with {then}")
    parameters = {
        key: parameter
        for group, saved_group in zip(live.param_groups, saved["param_groups"], strict=True)
        for key, parameter in zip(saved_group["params"], group["params"], strict=True)
    }
    makes: dict[Any, Any] = {}
    for key, items in saved["state"].items():
        where, parameter = f"{name}.state.{key}", parameters.get(key)
        if parameter is None or not isinstance(items, dict):
            makes[key] = matcher.new(items, None, where)
            continue
        for field in filter(items.__contains__, _SHAPED_LIKE_THE_PARAMETER):
            _check_shape(matcher, items[field], live, parameter, child(where, field))
        likes = {field: None if field == "step" else parameter for field in items}
        makes[key] = matcher.new(items, likes, where, loosely=True)
    others = {key: item for key, item in saved.items() if key != "state"}
    rest = matcher.new(others, {"param_groups": live.param_groups}, name)

    def load(state: dict[str, Any]) -> None:
        live.load_state_dict(state)
        for key, parameter in parameters.items():
            if key in state["state"] and parameter in live.state:
                live.state[parameter] = _as_saved(state["state"][key], live.state[parameter])

    def backup() -> Any:  # the inherited method replaces the state, and changes no tensor
        is_inherited = type(live).load_state_dict is tensors.imported().optim.Optimizer.load_state_dict
        return live.state_dict() if is_inherited else copied(live.state_dict())

    matcher.changes.risky(
        name, lambda: rest() | {"state": {k: make() for k, make in makes.items()}}, load, backup
    )


def _check_shape(matcher: Matcher, saved: Any, optimizer: Any, parameter: Any, name: str) -> None:
    if not isinstance(saved, ArrayRef) or not type(optimizer).__module__.startswith("torch.optim."):
        return
    entry, local = matcher.arrays.entry(saved), template_of(parameter, name)
    if local and entry.role != "local" and entry.shape != local.shape:
        raise Mismatch(
            f"{shown(name)} was saved with the shape {entry.shape}; its parameter has {local.shape}"
        )


def _as_saved(saved: Any, loaded: Any) -> Any:
    """Undo PyTorch's casts: it turns tensors into the parameter's type, and strings into nonsense."""
    if isinstance(saved, str):
        return saved
    if isinstance(saved, tensors.imported().Tensor) and isinstance(loaded, tensors.imported().Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict | list) and isinstance(loaded, dict | list):
        present = dict(members(loaded))
        for key, item in members(saved):
            if key in present:
                loaded[key] = _as_saved(item, present[key])
    return loaded


def _buckets(matcher: Matcher, ddp: Any, order: Any, name: str) -> None:
    if not (obstacle := wrappers.obstacle_to_regrouping(ddp, order)):
        matcher.changes.certain(name, ready(order), lambda order: wrappers.regroup_buckets(ddp, order))
    elif ddp.process_group.rank() == 0:
        warn(
            f"DDP's buckets for {shown(name)} cannot be restored, as {obstacle}; "
            "the next step may round differently"
        )
