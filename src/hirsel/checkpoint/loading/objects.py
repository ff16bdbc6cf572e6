"""This module restores objects that have `load_state_dict()`: modules, optimizers, and all the rest."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any

from hirsel.checkpoint.errors import Mismatch, some, warn
from hirsel.checkpoint.format.tree import ArrayRef, ObjectRef, child, rebuilt, shown
from hirsel.checkpoint.loading import growth, optimizers
from hirsel.checkpoint.loading.arrays import template_of
from hirsel.checkpoint.loading.changes import copied, ready
from hirsel.checkpoint.state import arrays, holders, modules, tensors, torch_internals, wrappers

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher


def restore(matcher: Matcher, saved: ObjectRef, wrapped: Any, name: str) -> None:
    live, ddp = wrappers.unwrapped(wrapped)
    matcher.session.meet(name, wrapped)
    if holders.is_optimizer(live) and optimizers.is_optimizer_state(saved.state):
        optimizers.restore(matcher, saved.state, live, name)
    elif modules.is_module(live) and isinstance(saved.state, dict):
        if (hidden := matcher.session.hidden.get(name)) and hidden.growth:
            growth.regrow(matcher, hidden, wrapped, name)
        _module(matcher, saved.state, live, name, is_wrapped=live is not wrapped)
    else:
        _meet_parts(matcher, live, name)
        now = live.state_dict()
        _check_arrays_were_saved(state := _aligned_throughout(saved.state, now), now, name)
        make = matcher.new(state, now, name)
        matcher.changes.risky(name, make, live.load_state_dict, lambda: copied(live.state_dict()))
    if ddp is not None and saved.extra is not None and matcher.session.same_ranks:
        restore_buckets(matcher, ddp, saved.extra, name)


def _meet_parts(matcher: Matcher, live: Any, name: str) -> None:
    """Give the modules and optimizers in one of the program's own objects the structure that they had."""
    session = matcher.session
    parts = {child(name, key): part for key, part in holders.parts_within(live).items()}
    for key in sorted(parts.keys() & session.hidden.keys()):
        session.meet(key, part := parts[key])
        if holders.is_optimizer(part):
            session.deferred.append(functools.partial(optimizers.regroup, matcher, part, key))
        elif session.hidden[key].growth:
            growth.regrow(matcher, session.hidden[key], part, key)


def aligned(saved: dict[Any, Any], live: Any) -> dict[Any, Any]:
    """Give saved keys their live spelling, where the two differ only by `torch.compile`."""
    if saved.keys() <= live.keys():
        return saved
    spelling = {torch_internals.uncompiled_key(key): key for key in live}
    keys = [key if key in live else spelling.get(torch_internals.uncompiled_key(key), key) for key in saved]
    if keys == list(saved) or len(set(keys)) < len(keys):
        return saved
    (result := copy.copy(saved)).clear()
    result.update(zip(keys, saved.values(), strict=True))
    return result


def _aligned_throughout(saved: Any, now: Any) -> Any:
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return saved
    saved = aligned(saved, now)
    return rebuilt(saved, {key: _aligned_throughout(item, now.get(key)) for key, item in saved.items()})


def _with_live_keys(saved: dict[Any, Any], live: Any, now: dict[Any, Any], is_wrapped: bool) -> Any:
    """Put the live module's wrappers into the keys. Format 1 also allows keys that still have wrappers."""
    if saved.keys() == now.keys():
        return saved
    keys = {plain: key for key, plain in (modules.plain_keys(modules.nodes_of(live), now) or {}).items()}
    if is_wrapped:  # by a subclass of DDP, which was once saved as a module of its own
        keys |= {f"module.{key}": key for key in now}
    return aligned({key if key in now else keys.get(key, key): item for key, item in saved.items()}, now)


def _check_arrays_were_saved(saved: Any, now: Any, name: str) -> None:
    """Raise `Mismatch` if the fresh object has an array that the checkpoint lacks."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for key, item in now.items():
            if key in saved:
                _check_arrays_were_saved(saved[key], item, child(name, key))
            elif arrays.is_array(item):
                raise Mismatch(f"{shown(child(name, key))} is not in the checkpoint")


def _module(matcher: Matcher, saved: dict[Any, Any], live: Any, name: str, is_wrapped: bool) -> None:
    saved = _with_live_keys(saved, live, now := live.state_dict(), is_wrapped)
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


def restore_buckets(matcher: Matcher, ddp: Any, order: Any, name: str) -> None:
    if not (obstacle := wrappers.obstacle_to_regrouping(ddp, order)):
        matcher.changes.certain(name, ready(order), lambda order: wrappers.regroup_buckets(ddp, order))
    elif ddp.process_group.rank() == 0:
        warn(
            f"DDP's buckets for {shown(name)} cannot be restored, as {obstacle}; "
            "the next step may round differently"
        )
