"""This module walks the state once, for its tree of plain values and the arrays that the tree refers to."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import msgspec

from hirsel.checkpoint.errors import Unstorable, cause
from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.manifest import Library, Role
from hirsel.checkpoint.format.shard import RESERVED
from hirsel.checkpoint.format.tree import PLAIN, Encoder, child, class_name, shown
from hirsel.checkpoint.marks import PerRank
from hirsel.checkpoint.state import arrays, composites, configs, instances, jax_arrays, tensors
from hirsel.checkpoint.state.generators import generator_of, global_states
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.state.wrappers import bucket_order, is_optimizer_or_scheduler, is_stateful, unwrapped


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

    def __init__(self, state: Mapping[Any, Any], ranks: int) -> None:
        self._ranks = ranks
        self.shared, self.own = Arrays(), Arrays()
        self.values: dict[str, Any] = {}
        self.generators = {name: PLAIN.encode(each, name) for name, each in global_states().items()}
        self._arrays = self.shared
        self._taken = {*RESERVED, *self.generators}
        self._objects: list[tuple[str, Any]] = []
        self._alive: list[Any] = []  # an identity must not be reused while the walk lasts
        self._first_keys: dict[int, str] = {}
        self._keeps_code = False
        self.tree = {"dict": self.mapping(state, "", 0)}

    def other(self, value: Any, name: str, depth: int) -> Any:
        if local := arrays.describe(value, name):
            self._alive.append(value)
            return {"array": self._arrays.names.get(local.identity) or self._add(local, name)}
        if isinstance(value, PerRank):
            return self._per_rank(value, name, depth)
        if generator := generator_of(value):
            self.generators[name := self._unique(name)] = PLAIN.encode(generator.get(), name)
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
        if local.box is None:
            slot = Slot(name, local.dtype, local.shape, local.library, "whole", None)
        elif self._arrays is self.own:
            slot = Slot(name, local.dtype, local.box.shape, local.library, "local", None)
        else:
            slot = Slot(name, local.dtype, local.shape, local.library, "boxes", local.box)
        self._arrays.slots.append(slot)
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
        self._arrays = self.own
        node = self.encode(mark.value, name, depth + 1)
        self._arrays = self.shared
        self.values[name := self._unique(name)] = node
        return {"own": name}

    def _object(self, value: Any, name: str, depth: int) -> Any:
        value, ddp = unwrapped(value)
        try:
            state = value.state_dict()
        except Exception as error:
            raise Unstorable(f"cannot save {shown(name)}: its state_dict() raised {cause(error)}") from error
        self._objects.append((name, value))
        encode = self._with_code if is_optimizer_or_scheduler(value) else self.encode
        return {"object": [encode(state, name, depth + 1), bucket_order(ddp, self._ranks)]}

    def buffers(self) -> set[str]:
        """Return the names of modules' buffers. Those of BatchNorm, for one, rightly differ between ranks."""
        torch = tensors.imported()
        modules = [
            (name, each) for name, each in self._objects if torch and isinstance(each, torch.nn.Module)
        ]
        return {child(name, key) for name, module in modules for key, _ in module.named_buffers()}
