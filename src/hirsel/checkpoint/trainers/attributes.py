"""This module lists the plain attributes that a program keeps on its trainer, data module and data sets."""

from __future__ import annotations

import dis
import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from hirsel.checkpoint.state.caching import per_class
from hirsel.checkpoint.trainers.patches import FRAMEWORKS

_LIBRARIES = (*FRAMEWORKS, "lightning_fabric", "accelerate", "datasets", "torch", "torchvision", "builtins")
_ITEMS, _DEPTH, _MOST_DATA_SETS = 16, 3, 64


def data_sets(loaders: Iterable[Any]) -> list[Any]:
    """Return the loaders' data sets, with those that a `Subset` or a `ConcatDataset` wraps."""
    found = [getattr(loader, "dataset", None) for loader in loaders]
    for each in found:
        attributes = getattr(each, "__dict__", {})
        parts = attributes.get("datasets")
        inner = [attributes.get("dataset"), *(parts if type(parts) is list else ())]
        found += [part for part in inner if part is not None][: max(0, _MOST_DATA_SETS - len(found))]
    return found


def plain_attributes(owner: Any) -> dict[str, Any]:
    """Return the program's own plain attributes, without caches or the epoch that the framework sets."""
    names = _own_names(type(owner))
    return {
        key: value
        for key, value in getattr(owner, "__dict__", {}).items()
        if key in names
        and "cache" not in key.lower()
        and not (key.lstrip("_") == "epoch" and hasattr(owner, "set_epoch"))
        and _is_plain(value, _DEPTH)
    }


@per_class
def _own_names(kind: type) -> frozenset[str]:
    """Return the names that the program's own classes use, but for those that a library's base class sets."""
    stock = [each for each in kind.__mro__ if each.__module__.partition(".")[0] in _LIBRARIES]
    own = [each for each in kind.__mro__ if each not in stock]
    names = {name for code in _code_of(own) for name in code.co_names}
    for code in _code_of(stock):
        if not names.isdisjoint(code.co_names):
            for load, store in itertools.pairwise(dis.get_instructions(code)):
                target = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
                if store.opname == "STORE_ATTR" and (target == ("self",) or load.opname == "EXTENDED_ARG"):
                    names.discard(store.argval)
    return frozenset(names)


def _code_of(classes: list[type]) -> Iterator[types.CodeType]:
    members = (
        each.fget if isinstance(each, property) else each for kind in classes for each in vars(kind).values()
    )
    codes = [getattr(inspect.unwrap(each), "__code__", None) for each in members if inspect.isfunction(each)]
    for code in codes:
        if code:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            yield code


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):  # within a container, they tend to be loaded samples
        return depth == _DEPTH and value.ndim <= 1 and sum(value.shape) <= _ITEMS
    if depth and isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain(item, depth - 1) for item in itertools.islice(items, _ITEMS))
    return value is None or isinstance(value, int | float | str | np.generic)
