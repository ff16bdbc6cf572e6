"""This module sums up an attribute in a short text, which shows whether training has changed it."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from hirsel.checkpoint.errors import Unstorable
from hirsel.checkpoint.format.shard import checksum
from hirsel.checkpoint.format.tree import Encoder, members
from hirsel.checkpoint.state import arrays, configs, instances, jax_arrays, modules, tensors, torch_internals
from hirsel.checkpoint.state.generators import generator_of
from hirsel.checkpoint.state.holders import Unsavable
from hirsel.checkpoint.state.wrappers import is_stateful

_SCALARS = frozenset({type(None), bool, int, float, str})
_LONGEST_TEXT = 32
_DEPTH, _ITEMS, _BYTES = 3, 64, 1 << 20
"""These bound the search for a change in an object that cannot be stored."""
_unique = itertools.count()


class Outline(msgspec.Struct, frozen=True, gc=False):
    """An outline's text is equal for equal values, apart from what their arrays and generators hold."""

    text: str
    content: Literal["plain", "arrays", "opaque"]
    """An `opaque` value cannot be stored, and its text means something only within one process."""


class Outliner(Encoder):
    """This outlines the attributes within one object of the state. `paths` names its own parts, by id."""

    def __init__(self, paths: dict[int, str], nodes: list[modules.Node]) -> None:
        self._paths, self._nodes = paths, nodes
        self._done: dict[int, tuple[Any, Outline]] = {}
        self._has_arrays = False

    @functools.cached_property
    def _storages(self) -> dict[int | None, str]:
        return {_storage_of(part): path for path, _, part in modules.parts_of(self._nodes)}

    def outline(self, value: Any) -> Outline:
        if type(value) in _SCALARS and len(text := ascii(value)) <= _LONGEST_TEXT:
            return Outline(text, "plain")
        if id(value) not in self._done:  # every layer of a model may hold its config
            self._done[id(value)] = (value, self._outline(value))
        return self._done[id(value)][1]

    def _outline(self, value: Any) -> Outline:
        self._has_arrays = False
        if not instances.is_code(value):
            with contextlib.suppress(Unstorable):
                text = checksum(msgspec.json.encode(self.encode(value, "")))
                return Outline(text, "arrays" if self._has_arrays else "plain")
        return Outline(checksum(ascii(_signs(value, _DEPTH)).encode()), "opaque")

    def other(self, value: Any, name: str, depth: int) -> Any:
        if id(value) in self._paths:
            return {"part": self._paths[id(value)]}
        if (storage := _storage_of(value)) and storage in self._storages:  # it is restored with that part
            return {"view": [self._storages[storage], *value.shape, value.storage_offset()]}
        if arrays.is_array(value) or jax_arrays.is_jax(value):
            self._has_arrays = True
            with contextlib.suppress(AttributeError, RuntimeError):  # a lazy or nested tensor has no shape
                return {"array": [str(value.dtype), *value.shape]}
            return {"array": []}
        if configs.is_config(value):
            return self.encode(configs.plain(value), name, depth + 1)
        if generator_of(value) or is_stateful(value):
            self._has_arrays = True
            return {"object": type(value).__name__}
        if (torch := tensors.imported()) and isinstance(value, torch.dtype | torch.Size | torch.device):
            return {"torch": value.type if isinstance(value, torch.device) else str(value)}
        if instances.holds_data(type(value)):
            parts = [type(value).__name__, instances.content_of(value), instances.attributes_of(value)]
            return self.encode(parts, name, depth)
        if instances.is_code(value):
            return {"code": instances.code_name(value)}
        return super().other(value, name, depth)


def _storage_of(value: Any) -> int | None:
    torch = tensors.imported()
    is_plain = torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return torch_internals.storage_id(value) if is_plain else None


def _signs(value: Any, depth: int) -> Any:
    """Return what would show that an object of any kind has changed."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is Unsavable or (isinstance(value, Iterator) and not isinstance(value, io.IOBase)):
        return next(_unique)  # nothing shows how far an iterator has come
    if isinstance(value, np.ndarray | np.generic):
        return checksum(value.flat[:: value.nbytes // _BYTES + 1].tobytes())
    if (torch := tensors.imported()) and isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.nn.Parameter) else (id(value), torch_internals.version(value))
    if generator := generator_of(value):
        return generator.get()
    if not depth or isinstance(value, type) or is_stateful(value):
        return getattr(value, "__name__", None) if isinstance(value, type) else kind.__name__
    if instances.is_code(value):
        return instances.code_sign(value), [_signs(each, 0) for each in _enclosed(value)]
    inner = [item for _, item in itertools.islice(members(value), _ITEMS)]
    if isinstance(value, list | deque):  # which tend to change at their end
        inner += itertools.islice(reversed(value), max(0, min(_ITEMS, len(value) - _ITEMS)))
    package = kind.__module__.partition(".")[0]
    if (package not in sys.stdlib_module_names and package != "torch") or instances.holds_data(kind):
        inner += itertools.islice(instances.attributes_of(value).values(), _ITEMS)
    size = len(value) if isinstance(value, dict | list | tuple | set) else None
    return kind.__name__, size, [_signs(each, depth - 1) for each in inner]


def _enclosed(function: Any) -> Iterator[Any]:
    """Yield the plain variables of a closure, such as a counter, or the arguments of a `partial`."""
    if isinstance(function, functools.partial):
        yield from (each for each in (*function.args, *function.keywords.values()) if type(each) in _SCALARS)
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            content = cell.cell_contents
            items = [item for _, item in itertools.islice(members(content), _ITEMS)]
            yield from (each for each in (content, *items) if type(each) in _SCALARS or generator_of(each))
