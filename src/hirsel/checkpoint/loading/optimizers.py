"""This module restores PyTorch's optimizers, with any groups of parameters that training added."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hirsel.checkpoint.errors import Mismatch
from hirsel.checkpoint.format.tree import ArrayRef, OwnRef, child, members, shown
from hirsel.checkpoint.loading.arrays import template_of
from hirsel.checkpoint.loading.changes import Make, copied, ready
from hirsel.checkpoint.state import tensors, zero

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher

_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def is_optimizer_state(saved: Any) -> bool:
    if not isinstance(saved, dict) or not isinstance(saved.get("state"), dict | OwnRef):
        return False
    groups = saved.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)


def restore(matcher: Matcher, saved: dict[str, Any], live: Any, name: str) -> None:
    def plan() -> None:
        regroup(matcher, live, name)
        _plan(matcher, saved, live, name)

    if _may_have_other_parameters(matcher, name):
        matcher.session.deferred.append(plan)
    else:
        plan()


def _may_have_other_parameters(matcher: Matcher, name: str) -> bool:
    """Say whether training regrouped or grew anything. A rebuilt module has new parameter objects."""
    hidden = matcher.session.hidden
    return name in hidden and any(each.regrouped or each.growth for each in hidden.values())


def regroup(matcher: Matcher, live: Any, name: str) -> None:
    """Give the optimizer the parameters that it had. One that the state lacks must still be in its place."""
    if not _may_have_other_parameters(matcher, name):
        return
    hidden = matcher.session.hidden[name]
    before, groups = [(group, list(group["params"])) for group in live.param_groups], []
    for number, keys in enumerate(hidden.groups):
        olds = dict(enumerate(before[number][1])) if number < len(before) else {}
        found = [matcher.session.in_state(key) for key in keys]
        groups.append([olds.get(index) if each is None else each for index, each in enumerate(found)])
        if any(each is None for each in groups[-1]):
            raise Mismatch(
                f"training added parameters to group {number} of {shown(name)}, and the state does not hold "
                "them; put their module into the state, or add them before resuming"
            )

    def undo() -> None:
        live.param_groups[len(before) :] = [group for group, _ in before[len(groups) :]]
        for group, (_, parameters) in zip(live.param_groups, before, strict=True):
            group["params"][:] = parameters

    matcher.changes.made(undo)
    del live.param_groups[len(groups) :]
    for group, parameters in zip(live.param_groups, groups, strict=False):
        group["params"][:] = parameters
    for parameters in groups[len(before) :]:
        is_named = "param_names" in live.param_groups[0]  # the saved names replace these
        live.add_param_group({"params": [("", each) for each in parameters] if is_named else parameters})


def _plan(matcher: Matcher, saved: dict[str, Any], live: Any, name: str) -> None:
    """Plan the optimizer's state. A fresh one has none to fill, so each tensor is made like its parameter."""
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
    is_split, is_zero = isinstance(saved["state"], OwnRef), zero.is_zero(live)
    local = zero.local_optimizer(live) if is_zero else live
    ours = {id(each) for group in local.param_groups for each in group["params"]}
    makes = {
        key: _state(source, items, live, parameters.get(key), f"{name}.state.{key}")
        for source, states in (
            matcher.session.every_ranks(saved["state"]) if is_split else [(matcher, saved["state"])]
        )
        for key, items in states.items()
        if not is_zero or id(parameters.get(key)) in ours
    }
    others = {key: item for key, item in saved.items() if key != "state"}
    rest = matcher.new(others, {"param_groups": live.param_groups}, name)

    def make() -> Any:
        return rest() | {"state": {key: each() for key, each in makes.items()}}

    if is_zero:
        matcher.changes.risky(
            name, make, lambda state: _load_zero(live, state), lambda: zero.local_state(live)
        )
    else:  # the inherited method replaces the state, and changes no tensor
        backup = live.state_dict if _is_inherited(live) else lambda: copied(live.state_dict())
        matcher.changes.risky(name, make, lambda state: _load(live, state, parameters), backup)
        matcher.changes.certain(name, ready(_tensor_options(live)), lambda olds: _keep_tensors(live, olds))


def _tensor_options(optimizer: Any) -> list[tuple[int, str, Any]]:
    return [
        (number, key, item)
        for number, group in enumerate(optimizer.param_groups)
        for key, item in group.items()
        if type(item) is tensors.imported().Tensor
    ]


def _keep_tensors(optimizer: Any, olds: list[tuple[int, str, Any]]) -> None:
    """Put back each tensor, such as a rate, that the program may hold and change under a name of its own."""
    filled = {id(each) for each in getattr(optimizer, "defaults", {}).values()}  # as an attribute
    for number, key, old in olds:
        new = optimizer.param_groups[number].get(key)
        if type(new) is type(old) and (new.shape, new.dtype) == (old.shape, old.dtype):
            if id(old) not in filled and tensors.is_writable(old):
                filled.add(id(old))
                tensors.copy(old, new)
            if old.equal(new.to(old.device)):
                optimizer.param_groups[number][key] = old


def _state(matcher: Matcher, items: Any, optimizer: Any, parameter: Any, name: str) -> Make:
    if parameter is None or not isinstance(items, dict):
        return matcher.new(items, None, name)
    for field in filter(items.__contains__, _SHAPED_LIKE_THE_PARAMETER):
        _check_shape(matcher, items[field], optimizer, parameter, child(name, field))
    return matcher.new(items, {field: None if field == "step" else parameter for field in items}, name, True)


def _is_inherited(optimizer: Any) -> bool:
    return type(optimizer).load_state_dict is tensors.imported().optim.Optimizer.load_state_dict


def _load(optimizer: Any, state: dict[str, Any], parameters: dict[Any, Any]) -> None:
    states = state["state"]
    if _is_inherited(optimizer):
        state = state | {"state": {key: _castable(items) for key, items in states.items()}}
        _load_in_place(optimizer, state)
    else:
        optimizer.load_state_dict(state)
    for key, parameter in parameters.items():
        if key in states and parameter in optimizer.state:
            optimizer.state[parameter] = _as_saved(states[key], optimizer.state[parameter])
    for key in states.keys() - parameters.keys() if _is_inherited(optimizer) else ():
        optimizer.state[key] = states[key]


def _load_in_place(optimizer: Any, state: dict[str, Any]) -> None:
    """Load the state into the optimizer's existing dicts, which the program or a wrapper may hold."""
    groups, states = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    for old, new in (*zip(groups, optimizer.param_groups, strict=True), (states, optimizer.state)):
        if old is not new:
            old.clear()
            old.update(new)
    optimizer.param_groups, optimizer.state = groups, states


def _load_zero(optimizer: Any, state: dict[str, Any]) -> None:
    indices, local = zero.indices_of(optimizer), zero.local_optimizer(optimizer)
    pairs = list(zip(state["param_groups"], local.param_groups, strict=True))
    groups = [saved | {"params": [indices[id(each)] for each in ours["params"]]} for saved, ours in pairs]
    parameters = {indices[id(each)]: each for group in local.param_groups for each in group["params"]}
    _load(local, {"state": state["state"], "param_groups": groups}, parameters)
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update({key: item for key, item in saved.items() if key != "params"})


def _check_shape(matcher: Matcher, saved: Any, optimizer: Any, parameter: Any, name: str) -> None:
    if not isinstance(saved, ArrayRef) or not type(optimizer).__module__.startswith("torch.optim."):
        return
    entry, local = matcher.arrays.entry(saved), template_of(parameter, name)
    if local and entry.role != "local" and entry.shape != local.shape:
        raise Mismatch(
            f"{shown(name)} was saved with the shape {entry.shape}; its parameter has {local.shape}"
        )


def _survives_casting(value: Any) -> bool:
    """Say whether `load_state_dict` leaves a value whole. It rebuilds each iterable from a generator."""
    is_tensor = isinstance(value, tensors.imported().Tensor)
    return type(value) in (dict, list) or is_tensor or not hasattr(type(value), "__iter__")


def _castable(value: Any) -> Any:
    if type(value) is dict:
        return {key: _castable(item) for key, item in value.items()}
    if type(value) is list:
        return [_castable(item) for item in value]
    return value if _survives_casting(value) else None


def _as_saved(saved: Any, loaded: Any) -> Any:
    """Undo PyTorch's casts: it turns tensors into the parameter's type, and strings into nonsense."""
    if isinstance(saved, str) or (loaded is None and not _survives_casting(saved)):
        return saved
    if isinstance(saved, tensors.imported().Tensor) and isinstance(loaded, tensors.imported().Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict | list) and isinstance(loaded, dict | list):
        present = dict(members(loaded))
        for key, item in members(saved):
            if key in present:
                loaded[key] = _as_saved(item, present[key])
    return loaded
