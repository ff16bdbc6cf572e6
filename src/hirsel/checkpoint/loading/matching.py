"""This module matches a saved tree to the live state, and plans the changes. It changes and reads nothing.

The structure comes from the checkpoint. The live state says where each array goes, and which part of it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

from hirsel.checkpoint.errors import Mismatch
from hirsel.checkpoint.format.tree import (
    ArrayRef,
    Composite,
    ObjectRef,
    OwnRef,
    child,
    is_named_tuple,
    members,
    rebuilt,
    shown,
)
from hirsel.checkpoint.loading import objects
from hirsel.checkpoint.loading.arrays import SavedArrays, template_of
from hirsel.checkpoint.loading.changes import Changes, Make, ready
from hirsel.checkpoint.marks import PerRank
from hirsel.checkpoint.state import arrays, composites
from hirsel.checkpoint.state.generators import generator_of
from hirsel.checkpoint.state.wrappers import is_stateful

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MUTABLE = (list, dict, set, deque, bytearray)
_REFERENCES = (ArrayRef, OwnRef, ObjectRef, Composite)


def is_plain(value: Any) -> bool:
    """Say whether a live value holds nothing that is restored in place."""
    if type(value) in _SCALARS:
        return True
    if arrays.is_array(value) or isinstance(value, PerRank) or generator_of(value) or is_stateful(value):
        return False
    return all(is_plain(item) for _, item in members(value))


def _is_literal(saved: Any) -> bool:
    if type(saved) in _SCALARS:
        return True
    return not isinstance(saved, _REFERENCES) and all(_is_literal(item) for _, item in members(saved))


def unlike(name: str, saved: Any, live: Any) -> Mismatch:
    kinds: dict[type, str] = {
        ArrayRef: "an array",
        Composite: "a sparse or other special value",
        ObjectRef: "a state_dict()",
    }
    was = kinds.get(type(saved), f"a value of type {type(saved).__name__}")
    if isinstance(saved, OwnRef):
        was = "a random generator" if saved.is_generator else "a PerRank"
    return Mismatch(f"{shown(name)} is of type {type(live).__name__}, but was saved as {was}")


class Matcher:
    """A matcher walks a saved tree and the live state together, and records each change to make."""

    def __init__(
        self, saved: SavedArrays, changes: Changes, own: Callable[[OwnRef, Any, str], None], same_ranks: bool
    ) -> None:
        self.arrays, self.changes, self.same_ranks, self._own = saved, changes, same_ranks, own
        self._refilled: set[int] = set()

    def place(self, saved: Any, live: Any, name: str) -> Make | None:
        """Plan one value. Return a maker of its replacement, or `None` if it is restored in place."""
        if isinstance(saved, ArrayRef) and not is_plain(live):
            return self._array(saved, live, name)
        if isinstance(saved, OwnRef):
            self._own(saved, live, name)
        elif isinstance(saved, ObjectRef):
            if not is_stateful(live):
                raise unlike(name, saved, live)
            objects.restore(self, saved, live, name)
        elif is_plain(live):
            return self._plain(saved, live, name)
        elif isinstance(saved, Composite) and arrays.is_array(live):
            self._composite(saved, live, name)
        elif isinstance(saved, dict) and isinstance(live, dict):
            self.mapping(saved, live, name)
        elif isinstance(saved, list | tuple | deque) and isinstance(live, list | tuple | deque):
            return self._sequence(saved, live, name)
        else:
            raise unlike(name, saved, live)
        return None

    def _array(self, saved: ArrayRef, live: Any, name: str) -> Make | None:
        if (local := template_of(live, name)) is None:
            raise unlike(name, saved, live)
        is_placeholder = (
            local.box is None and not local.nbytes and local.shape != self.arrays.entry(saved).shape
        )
        if is_placeholder or self.arrays.fill(saved, local, live, name):
            return self.arrays.new(saved, live, name)
        return None

    def _plain(self, saved: Any, live: Any, name: str) -> Make | None:
        make = self.new(saved, live, name)
        if type(live) is not type(saved) or not isinstance(live, _MUTABLE) or id(live) in self._refilled:
            return make
        if isinstance(live, deque) and live.maxlen != saved.maxlen:
            return make
        # The program may well hold this list or dict under a name of its own.
        self._refilled.add(id(live))
        self.changes.certain(name, make, lambda value: _refill(live, value))
        return None

    def _composite(self, saved: Composite, live: Any, name: str) -> None:
        make = self.new(saved, None, name)

        def checked() -> Any:
            now, then = composites.form_of(live), composites.form_of(value := make())
            if now != then:
                raise Mismatch(f"{shown(name)} is {now}, but was saved as {then}")
            return value

        if template_of(live, name):
            raise unlike(name, saved, live)
        self.changes.certain(name, checked, lambda value: composites.overwrite(live, value))

    def mapping(self, saved: dict[Any, Any], live: MutableMapping[Any, Any], name: str) -> None:
        """Plan a dict. A plain value that the program adds only later, such as its best loss, is put back."""
        removed = [key for key in saved if key not in live and not _is_literal(saved[key])]
        objects.check_keys(name, [key for key in live if key not in saved], removed)
        for key, item in saved.items():
            self._assign(live, key, self.place(item, live.get(key), child(name, key)), name)

    def _sequence(self, saved: Any, live: Any, name: str) -> Make | None:
        if len(saved) != len(live):
            raise Mismatch(f"{shown(name)} has {len(live):,} items, but was saved with {len(saved):,}")
        makes = [self.place(saved[index], item, child(name, index)) for index, item in enumerate(live)]
        if isinstance(live, tuple) and any(makes):
            pairs = list(enumerate(zip(makes, live, strict=True)))
            return lambda: rebuilt(live, {at: make() if make else old for at, (make, old) in pairs})
        for index, make in enumerate(makes):
            self._assign(live, index, make, name)
        return None

    def _assign(self, container: Any, key: Any, make: Make | None, name: str) -> None:
        if make:
            self.changes.certain(child(name, key), make, lambda value: container.__setitem__(key, value))

    def new(self, saved: Any, like: Any, name: str, loosely: bool = False) -> Make:
        """Plan a value that shares no array with the live state. `like` is the live value in its place."""
        if isinstance(saved, ArrayRef):
            return self.arrays.new(saved, like, name, loosely)
        if isinstance(saved, OwnRef | ObjectRef):
            self.place(saved, like, name)
            return ready(like)
        if isinstance(saved, Composite):
            parts = self.new(saved.parts, None, name)
            return lambda: _moved(composites.put_together(saved.kind, parts()), like)
        if is_named_tuple(saved) and getattr(like, "_fields", None) == saved._fields:
            saved = type(like)(*saved)
        if _is_literal(saved):
            return ready(saved)
        likes = dict(members(like))
        makes = {
            key: self.new(item, likes.get(key, like if loosely else None), child(name, key), loosely)
            for key, item in members(saved)
        }
        return lambda: rebuilt(saved, {key: make() for key, make in makes.items()})


def _moved(value: Any, like: Any) -> Any:
    return value.to(like.device) if hasattr(value, "to") and hasattr(like, "is_cuda") else value


def _refill(container: Any, value: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(value)
