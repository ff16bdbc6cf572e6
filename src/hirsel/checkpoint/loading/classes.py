"""This module finds the classes that a checkpoint names, among those that the program has already defined.

It imports nothing, and gives only enums, named tuples, classes that just hold data, and PyTorch's modules.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hirsel.checkpoint.format.tree import MAX_DEPTH, members
from hirsel.checkpoint.marks import PerRank
from hirsel.checkpoint.state import instances


class Classes:
    """This finds classes by name. Several may have one name, so those of the live state come first."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._found: dict[Any, Any] = {}

    def named(self, module: str, name: str) -> Any:
        """Return an enum or a class that holds data, or `None`."""
        if (module, name) not in self._found:
            live = [kind for kind in self._live if kind.__qualname__ == name]
            exact = [kind for kind in (*live, *self._defined(name)) if _module_of(kind) == _plain(module)]
            usable = (
                kind for kind in (*exact, *live) if issubclass(kind, enum.Enum) or instances.holds_data(kind)
            )
            self._found[module, name] = next(usable, None)
        return self._found[module, name]

    def named_tuple(self, name: str, fields: tuple[str, ...]) -> Any:
        if (name, fields) not in self._found:
            kinds = (kind for kind in (*self._live, *_subclasses(tuple)) if kind.__name__ == name)
            matching = (k for k in kinds if issubclass(k, tuple) and getattr(k, "_fields", None) == fields)
            self._found[name, fields] = next(matching, None)
        return self._found[name, fields]

    def subclass(self, base: type, module: str, name: str = "") -> Any:
        """Return a class that derives from `base`, or `None`."""
        kinds = (kind for kind in _subclasses(base) if kind.__qualname__ == name)
        return next((kind for kind in kinds if _module_of(kind) == _plain(module)), None)

    def _defined(self, name: str) -> list[type]:
        return self._by_name.get(name, [])

    @functools.cached_property
    def _by_name(self) -> dict[str, list[type]]:
        found = defaultdict(list)
        for kind in _subclasses(object):
            found[kind.__qualname__].append(kind)
        return found

    @functools.cached_property
    def _live(self) -> list[type]:
        kinds: dict[type, None] = {}
        seen: set[int] = set()

        def visit(value: Any, depth: int) -> None:
            kinds[kind := type(value)] = None
            if kind in (int, float, str) or id(value) in seen or depth > MAX_DEPTH:
                return
            seen.add(id(value))
            inner = [item for _, item in members(value)]
            if isinstance(value, dict | set | frozenset):
                inner += value
            if isinstance(value, PerRank):
                inner.append(value.value)
            elif instances.holds_data(kind):
                inner += instances.attributes_of(value).values()
            for item in inner:
                visit(item, depth + 1)

        visit(dict(self._state), 0)
        return list(kinds)


def _plain(module: str) -> str:
    """Return a module's usual name. A script's differs in the processes that `multiprocessing` spawns."""
    return "__main__" if module == "__mp_main__" else module


def _module_of(kind: type) -> str:
    return _plain(str(getattr(kind, "__module__", "")))


def _subclasses(root: type) -> Iterator[type]:
    """Yield every class below `root`. Of those with one parent, the latest to be defined comes first."""
    seen, pending = set[int](), [root]
    while pending:
        if id(kind := pending.pop()) not in seen:
            seen.add(id(kind))
            yield kind
            pending += type.__subclasses__(kind)
