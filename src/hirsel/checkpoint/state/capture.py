"""This module walks the state once, for its tree of plain values and the arrays that the tree refers to."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal

import msgspec

from hirsel.checkpoint.errors import Unstorable, cause
from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.manifest import Library, Role
from hirsel.checkpoint.format.shard import RESERVED
from hirsel.checkpoint.format.tree import IN_STATE, PLAIN, Encoder, class_name, shown
from hirsel.checkpoint.marks import PerRank, Sharded
from hirsel.checkpoint.state import (
    arrays,
    composites,
    configs,
    holders,
    instances,
    jax_arrays,
    modules,
    snapshots,
    tensors,
    zero,
)
from hirsel.checkpoint.state.baselines import Root
from hirsel.checkpoint.state.generators import generator_of, global_states, is_subclassed
from hirsel.checkpoint.state.hidden import HiddenWalk, key_of, lost_warning
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.state.wrappers import bucket_order, is_optimizer_or_scheduler, is_stateful, unwrapped

Tolerance = Literal["nothing", "lazy", "unready"]
"""Before a save is due, a tensor may be lazy. Before the first step, `state_dict()` may fail too."""


class Slot(msgspec.Struct, array_like=True, gc=False):
    """A slot holds all of an array that a plan depends on.

    While the slots stay the same, so does the plan.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    library: Library
    role: Role
    box: Box | None


class Arrays:
    """This lists captured arrays, with their names by identity so that tied ones are saved once."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.locals: list[Local] = []
        self.names: dict[Hashable, str] = {}


class Capture(Encoder):
    """A capture is the encoded state. It holds references to the arrays, and copies none."""

    def __init__(
        self,
        state: Mapping[Any, Any],
        ranks: int,
        tolerates: Tolerance = "nothing",
        excused: Collection[str] = (),
    ) -> None:
        self._ranks, self._tolerates, self._excused = ranks, tolerates, excused
        self.answered: set[str] = set()
        """These objects gave their `state_dict()`."""
        self.refusals: list[str] = []
        """These say why the `excused` ones did not."""
        self.shared, self.own = Arrays(), Arrays()
        self.hidden_arrays = Arrays()
        """These are outside every `state_dict()`. `place_hidden` makes them shared, or this rank's own."""
        self.values: dict[str, Any] = {}
        self.generators = {name: PLAIN.encode(each, name) for name, each in global_states().items()}
        self._arrays = self.shared
        self._taken = {*RESERVED, *self.generators}
        self._roots: list[Root] = []
        self._snapshots: dict[str, str] = {}
        self.immutables: dict[str, Any] = {}
        """These are the JAX arrays, which change only when the program puts new ones into the state."""
        self._depth_in_objects = 0
        self._walk: HiddenWalk | None = None
        self._alive: list[Any] = []  # an identity must not be reused while the walk lasts
        self._first_keys: dict[int, str] = {}
        self._keeps_code = False
        self.tree = {"dict": self.mapping(state, "", 0)}
        self._arrays, self._keeps_code = self.hidden_arrays, True
        self._arrays.names = self.shared.names | self.own.names if self._roots else {}
        self._walk = walk = HiddenWalk(self._roots, self.encode, ranks, tolerates != "unready")
        self.hidden = walk.walk()
        self._walk, self._lost = None, walk.lost  # a cycle would keep the arrays alive

    def place_hidden(self, is_shared: bool) -> None:
        """List the hidden arrays with the shared ones, which needs every rank to have the same slots."""
        slots, target = self.hidden_arrays.slots, self.shared if is_shared else self.own
        target.slots += slots if is_shared else map(_as_own, slots)
        target.locals += self.hidden_arrays.locals

    def warnings(self, named: set[str]) -> list[str]:
        """Say what a resume would not restore, apart from the keys in `named`, and add to those."""
        has_module = any(root.nodes for root in self._roots)  # then a module's snapshot is a deliberate copy
        found = {
            k: source for k, source in self._snapshots.items() if source != snapshots.MODULE or not has_module
        }
        lines = [snapshots.warning(key, source) for key, source in found.items() if key not in named]
        if lost := [key for key in self._lost if key not in named]:
            lines.append(lost_warning(lost, "will not be"))
        named.update(found, lost)
        return lines

    def mapping(self, value: Any, name: str, depth: int) -> Any:
        if not (self._depth_in_objects or self._walk) and (source := snapshots.source_of(value)):
            wholes = (key for key, kind in self._snapshots.items() if kind != snapshots.PART)
            if source != snapshots.PART or not any(not key or name.startswith(f"{key}.") for key in wholes):
                self._snapshots[name] = source
        return super().mapping(value, name, depth)

    def other(self, value: Any, name: str, depth: int) -> Any:
        if self._walk and (key := self._walk.key_in_state(unwrapped(value)[0])) is not None:
            return {"composite": ["code", PLAIN.encode(IN_STATE + key, name)]}
        if self._tolerates != "nothing" and tensors.is_lazy(value):
            return None
        if local := arrays.describe(value, name):
            self._alive.append(value)
            tensor = value.value if type(value) is Sharded else value
            if local.library != "numpy" and holders.is_trained(tensor):
                self._roots.append(Root(name, tensor))
            return {"array": self._arrays.names.get(local.identity) or self._add(local, name)}
        if isinstance(value, PerRank):
            return self._per_rank(value, name, depth)
        if generator := generator_of(value):
            self.generators[name := self._unique(name)] = PLAIN.encode(generator.get(), name)
            if is_subclassed(value):
                self._roots.append(Root(name, value))
            return {"generator": name}
        if configs.is_config(value):
            return {"composite": ["omegaconf", self.encode(configs.plain(value), name, depth + 1)]}
        if is_stateful(value):
            return self._object(value, name, depth)
        if parts := composites.taken_apart(value):
            return {"composite": [parts[0], *self.encode(parts[1:], name, depth + 1)]}
        if jax_arrays.is_jax(value):
            return self._jax(value, name, depth)
        if instances.holds_data(type(value)):
            return self._instance(value, name, depth)
        if self._keeps_code and instances.is_code(value):
            origin = class_name(value) if isinstance(value, type) else []
            return {"composite": ["code", instances.code_name(value), *origin]}
        return super().other(value, name, depth)

    def _jax(self, value: Any, name: str, depth: int) -> Any:
        try:
            kind, data, detail = jax_arrays.taken_apart(value)
        except Unstorable as error:
            raise Unstorable(f"cannot save {shown(name)}: {error}") from None
        if not (self._depth_in_objects or self._walk):
            self.immutables[name] = value
        return {"composite": [kind, self.other(data, name, depth), detail]}

    def _instance(self, value: Any, name: str, depth: int) -> Any:
        self._alive.append(value)
        first_key = self._first_keys.setdefault(id(value), name.encode(errors="backslashreplace").decode())
        content = self.encode(instances.content_of(value), name, depth + 1)
        attributes = self._with_code(instances.attributes_of(value), name, depth + 1)
        return {"composite": ["instance", *class_name(type(value)), first_key, content, attributes]}

    def _with_code(self, value: Any, name: str, depth: int) -> Any:
        """Encode a value in which functions and classes are left for the program to make again."""
        before, self._keeps_code = self._keeps_code, True
        try:
            return self.encode(value, name, depth)
        finally:
            self._keeps_code = before

    def _add(self, local: Local, name: str) -> str:
        name = self._arrays.names[local.identity] = self._unique(name)
        slot = Slot(
            name,
            local.dtype,
            local.shape,
            local.library,
            "whole" if local.box is None else "boxes",
            local.box,
        )
        self._arrays.slots.append(_as_own(slot) if self._arrays is self.own else slot)
        self._arrays.locals.append(local)
        return name

    def _unique(self, name: str) -> str:
        """Make a name unique. The keys `"a.b"` and `"a"`, `"b"` give the same name, as do `1` and `"1"`."""
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        while name in self._taken or not name:
            name += "#"
        self._taken.add(name)
        return name

    def _per_rank(self, mark: PerRank[Any], name: str, depth: int) -> Any:
        if self._arrays is self.own:
            raise Unstorable(f"cannot save {shown(name)}: it is a PerRank within a PerRank")
        if generator_of(mark.value):  # which is per rank anyway
            return self.other(mark.value, name, depth)
        before, self._arrays = self._arrays, self.own
        node = self.encode(mark.value, name, depth + 1)
        self._arrays = before
        self.values[name := self._unique(name)] = node
        return {"own": name}

    def _object(self, wrapped: Any, name: str, depth: int) -> Any:
        value, ddp = unwrapped(wrapped)
        try:
            state = zero.local_state(value) if zero.is_zero(value) else value.state_dict()
        except Exception as error:
            if self._tolerates == "unready" and not zero.is_zero(value):
                return None
            problem = f"cannot save {shown(name)}: its state_dict() raised {cause(error)}"
            if name not in self._excused:
                raise Unstorable(problem) from error
            self.refusals.append(problem)
            return None
        self.answered.add(name)
        self._roots.append(root := Root(name, wrapped))
        if zero.is_zero(value) and self._arrays is not self.own:
            state["state"] = PerRank(state["state"])
        if root.nodes and isinstance(state, dict):
            nodes = root.nodes if value is wrapped else modules.nodes_of(value)
            if keys := modules.plain_keys(nodes, state):
                state = {keys[key]: item for key, item in state.items()}
        encode = self._with_code if is_optimizer_or_scheduler(value) else self.encode
        self._depth_in_objects += 1
        try:
            return {"object": [encode(state, name, depth + 1), bucket_order(ddp, self._ranks)]}
        finally:
            self._depth_in_objects -= 1

    def buffers(self) -> set[str]:
        """Return the names of modules' buffers. Those of BatchNorm, for one, rightly differ between ranks."""
        return {
            key_of(root.name, node.path, key)
            for root in self._roots
            for node in root.nodes
            for key, _ in node.module.named_buffers(recurse=False)
        }


def _as_own(slot: Slot) -> Slot:
    return (
        slot if slot.box is None else Slot(slot.name, slot.dtype, slot.box.shape, slot.library, "local", None)
    )
