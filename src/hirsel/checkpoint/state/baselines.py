"""This module remembers what each object of a state was like when the program first showed it.

A fresh process makes the object like that again. So what differs from the baseline at a save is the work of
training, and is restored. What differs from it in a fresh process is a change to the program, and stays.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hirsel.checkpoint.format.hidden import Part
from hirsel.checkpoint.format.tree import MAX_DEPTH, members
from hirsel.checkpoint.marks import PerRank, Sharded
from hirsel.checkpoint.state import arrays, holders, instances, modules, tensors
from hirsel.checkpoint.state.generators import is_subclassed
from hirsel.checkpoint.state.holders import Holder
from hirsel.checkpoint.state.outlines import Outline, Outliner
from hirsel.checkpoint.state.wrappers import is_stateful, unwrapped

_WATCHED = 16
"""The strides of this many of a module's parameters are watched, so that no save has to ask each one."""


class Root:
    """A root is an object of the state, or a parameter that it holds directly, with all its holders."""

    def __init__(self, name: str, value: Any, is_within: bool = False) -> None:
        self.name, self.value = name, unwrapped(value)[0]
        self.is_within = is_within
        """This says that one of the program's own objects holds it, and decides which weights are saved."""
        self.nodes = modules.nodes_of(value) if modules.is_module(value) else []
        self.holders: list[Holder] = list(holders.holders_of(self.value, self.nodes))
        self.paths = {id(each.owner): each.path for each in reversed(self.holders) if each.role != "ddp"}
        """This gives the first path of each module and parameter within, by its id."""
        self.outliner = Outliner(self.paths, self.nodes)

    def groups(self) -> list[list[Any]]:
        """Return an optimizer's parameters, group by group."""
        return (
            [each["params"] for each in self.value.param_groups] if holders.is_optimizer(self.value) else []
        )


@dataclass(frozen=True)
class Baseline:
    """A baseline holds a root's attributes in outline, a module's layout, and an optimizer's groups."""

    held: dict[str, dict[str, Outline]]
    layout: dict[str, Part]
    groups: list[list[Any]]
    paths: dict[int, str]
    strides: dict[int, tuple[str, Any, Any]]
    """These are the path, shape and strides of a few parameters, by their places among the holders."""

    def restrided(self, root: Root) -> Iterator[Holder]:
        """Yield the watched parameters whose strides have changed, as `channels_last` changes them."""
        for index, (path, shape, strides) in self.strides.items():
            for holder in root.holders[index : index + 1]:
                is_same = (holder.role, holder.path) == ("parameter", path) and _is_strided(holder.owner)
                if is_same and holder.owner.shape == shape and holder.owner.stride() != strides:
                    yield holder

    def has_moved(self, paths: dict[int, str]) -> bool:
        """Say whether a submodule or a parameter is now at another path, as when two layers swap places."""
        return paths != self.paths and any(self.paths.get(key, path) != path for key, path in paths.items())

    def has_groups(self, groups: list[list[Any]]) -> bool:
        return [list(map(id, each)) for each in self.groups] == [list(map(id, each)) for each in groups]


_baselines: dict[int, Baseline] = {}


def baseline_of(root: Root, in_training: bool = False) -> Baseline:
    """Return the baseline, which is the root as it is now if this process has not seen it before.

    A root that first shows in training has replaced another, so a fresh process has none of its values.
    """
    if (key := id(root.value)) not in _baselines:
        held = {
            holder.id: {key: root.outliner.outline(each) for key, each in holders.values_of(holder).items()}
            for holder in root.holders
        }
        # PyTorch refuses to convert a tensor that has a weak reference.
        if not arrays.is_array(root.value) and type(root.value).__weakrefoffset__:
            weakref.finalize(root.value, _baselines.pop, key, None).atexit = False
        groups = [list(group) for group in root.groups()]
        if in_training:
            groups, held = [], {id_: _unstorable(outlines) for id_, outlines in held.items()}
        layout = modules.layout_of(root.nodes) if root.nodes else {}
        _baselines[key] = Baseline(held, layout, groups, root.paths, _some_strides(root))
    return _baselines[key]


def _is_strided(tensor: Any) -> bool:
    return not (tensors.is_lazy(tensor) or tensor.is_nested) and tensor.layout is tensors.imported().strided


def _some_strides(root: Root) -> dict[int, tuple[str, Any, Any]]:
    """Choose parameters from all over the module, and among those that have a memory format if any do."""
    found = [
        (index, (holder.path, holder.owner.shape, holder.owner.stride()))
        for index, holder in enumerate(root.holders)
        if holder.role == "parameter" and _is_strided(holder.owner) and holder.owner.ndim > 1
    ]
    found = [each for each in found if len(each[1][1]) > 3] or found
    return dict(found[:: (len(found) - 1) // _WATCHED + 1 or 1])


def _unstorable(outlines: dict[str, Outline]) -> dict[str, Outline]:
    return {key: each for key, each in outlines.items() if each.content == "opaque" or key == holders.HOOKS}


def remember(value: Any) -> None:
    """Take the baseline of one object, if it has anything to hold."""
    if id(unwrapped(value)[0]) not in _baselines and (root := Root("", value)).holders:
        baseline_of(root)


def remember_all(state: Any) -> None:
    """Take the baseline of every object in a state. This calls no `state_dict()`."""
    torch, seen = tensors.imported(), dict[int, Any]()

    def visit(value: Any, depth: int) -> None:
        if type(value) in (int, float, str) or id(value) in seen or depth > MAX_DEPTH:
            return
        seen[id(value)] = value
        if isinstance(value, PerRank | Sharded):
            visit(value.value, depth + 1)
        elif is_subclassed(value):
            _baselines.pop(id(value), None)  # one with `__slots__` is not forgotten when it goes
            remember(value)
        elif not torch and is_stateful(value):
            return
        elif torch and (holders.is_trained(value) if isinstance(value, torch.Tensor) else is_stateful(value)):
            if isinstance(value, torch.Tensor):
                _baselines.pop(id(value), None)  # it may be that of an earlier tensor at this address
            remember(value)
            for part in holders.parts_within(value).values():
                remember(part)
        else:
            attributes = instances.attributes_of(value) if instances.holds_data(type(value)) else {}
            for _, item in (*members(value), *attributes.items()):
                visit(item, depth + 1)

    visit(dict(state), 0)
