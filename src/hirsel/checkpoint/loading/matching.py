"""This module matches a saved tree to the live state, and plans the changes. It reads no file.

The structure comes from the checkpoint. The live state says where each array goes, and which part of it.
Planning changes only the structure of modules and optimizers, which `Changes` undoes if the resume fails.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import MutableMapping
from typing import Any

from hirsel.checkpoint.errors import Mismatch, some
from hirsel.checkpoint.format.tree import (
    IN_STATE,
    SCALARS,
    ArrayRef,
    Composite,
    Instance,
    Kept,
    ObjectRef,
    OwnRef,
    Unknown,
    child,
    is_literal,
    is_named_tuple,
    members,
    rebuilt,
    shown,
)
from hirsel.checkpoint.loading import objects
from hirsel.checkpoint.loading.arrays import SavedArrays, template_of
from hirsel.checkpoint.loading.changes import Changes, Make, ready
from hirsel.checkpoint.loading.classes import Classes
from hirsel.checkpoint.loading.session import Session
from hirsel.checkpoint.marks import PerRank, Sharded
from hirsel.checkpoint.state import arrays, composites, configs, holders, instances, jax_arrays
from hirsel.checkpoint.state.generators import generator_of
from hirsel.checkpoint.state.wrappers import is_stateful, unwrapped

_MUTABLE = (list, dict, set, deque, bytearray)
_SEQUENCES = (list, tuple, deque)


def is_plain(value: Any) -> bool:
    """Say whether a live value holds no array, generator or object that can only be restored in place."""
    if type(value) in SCALARS:
        return True
    if arrays.is_array(value) or isinstance(value, PerRank) or generator_of(value):
        return False
    if configs.is_config(value) or is_stateful(value):
        return configs.is_config(value)
    if instances.holds_data(type(value)) and not is_plain(instances.attributes_of(value)):
        return False
    return all(is_plain(item) for _, item in members(value))


def _needs_live_value(saved: Any) -> bool:
    """Say whether a saved value holds something that only the program can make, such as a model."""
    if isinstance(saved, Instance):
        return _needs_live_value(saved.content) or _needs_live_value(saved.attributes)
    return isinstance(saved, OwnRef | ObjectRef) or any(_needs_live_value(item) for _, item in members(saved))


def _undefined(name: str, unknown: Unknown) -> Mismatch:
    return Mismatch(
        f"{shown(name)} was saved with {shown(unknown.name)}, which this program has not defined; "
        "import it before resuming"
    )


def unlike(name: str, saved: Any, live: Any) -> Mismatch:
    kinds: dict[type, str] = {
        ArrayRef: "an array",
        Composite: "a sparse or other special value",
        ObjectRef: "a state_dict()",
    }
    was = kinds.get(type(saved), f"a value of type {type(saved).__name__}")
    if isinstance(saved, Instance):
        was = f"a value of type {getattr(saved.kind, '__name__', None) or saved.kind.name}"
    if isinstance(saved, OwnRef):
        was = "a random generator" if saved.is_generator else "a PerRank"
    return Mismatch(f"{shown(name)} is of type {type(live).__name__}, but was saved as {was}")


class Matcher:
    """A matcher walks a saved tree and the live state together, and records each change to make."""

    def __init__(self, saved: SavedArrays, changes: Changes, session: Session, classes: Classes) -> None:
        self.arrays, self.changes, self.session, self.classes = saved, changes, session, classes
        self._refilled: dict[int, tuple[Any, str | None]] = {}
        """This holds each live value that is restored in place, and for an instance its first key."""

    def place(self, saved: Any, live: Any, name: str) -> Make | None:
        """Plan one value. Return a maker of its replacement, or `None` if it is restored in place."""
        if isinstance(saved, ArrayRef) and not is_plain(live):
            return self._array(saved, live, name)
        if isinstance(saved, OwnRef):
            self.session.restore_own(saved, live, name)
        elif isinstance(saved, ObjectRef):
            if not is_stateful(live):
                raise unlike(name, saved, live)
            objects.restore(self, saved, live, name)
        elif isinstance(saved, Kept):
            return self.new(saved, live, name)
        elif isinstance(saved, Instance):
            return self._instance(saved, live, name)
        elif is_plain(live):
            return self._plain(saved, live, name)
        elif isinstance(saved, Composite) and arrays.is_array(live):
            self._composite(saved, live, name)
        elif isinstance(saved, dict) and isinstance(live, dict):
            self.mapping(saved, live, name)
        elif isinstance(saved, _SEQUENCES) and isinstance(live, _SEQUENCES):
            return self._sequence(saved, live, name)
        else:
            raise unlike(name, saved, live)
        return None

    def is_replaceable(self, live: Any) -> bool:
        return is_plain(live)

    def _meet_parameter(self, live: Any, name: str) -> None:
        if holders.is_trained(live := live.value if isinstance(live, Sharded) else live):
            self.session.meet(name, live)

    def _array(self, saved: ArrayRef, live: Any, name: str) -> Make | None:
        if name in self.session.hidden:
            self._meet_parameter(live, name)
        if (local := template_of(live, name)) is None:
            raise unlike(name, saved, live)
        is_placeholder = (
            local.box is None and not local.nbytes and local.shape != self.arrays.entry(saved).shape
        )
        if is_placeholder or self.arrays.fill(saved, local, live, name):
            return self.arrays.new(saved, live, name)
        return None

    def _plain(self, saved: Any, live: Any, name: str) -> Make | None:
        """Plan a plain value. A list, a dict or a config is refilled, as the program may hold it too."""
        if id(live) in self._refilled:
            return self.new(saved, live, name)
        if isinstance(saved, Composite) and saved.kind == "omegaconf" and configs.is_config(live):
            return self._config(saved, live, name)
        if type(live) is not type(saved) or not isinstance(live, (*_MUTABLE, tuple)):
            return self.new(saved, live, name)
        make = self._merged(saved, live, name)
        if isinstance(live, tuple) or (isinstance(live, deque) and live.maxlen != saved.maxlen):
            return make
        self._refilled[id(live)] = (live, None)
        self.changes.certain(name, make, lambda value: _refill(live, value))
        return None

    def _config(self, saved: Composite, live: Any, name: str) -> Make | None:
        if type(saved.parts[0]) is not type(before := configs.plain(live)):
            return self.new(saved, None, name)
        make = self.new(saved.parts[0], before, name)
        self.changes.risky(name, make, lambda values: configs.refill(live, values), ready(before))
        return None

    def _merged(self, saved: Any, live: Any, name: str, template: Make | None = None) -> Make:
        """Plan a container like `saved`. It holds the items of `live` that are restored in place."""
        olds = dict(members(live))
        lost = (
            [key for key in olds.keys() - dict(members(saved)).keys() if not is_plain(olds[key])]
            if olds
            else []
        )
        objects.check_keys(name, lost, [])
        if not isinstance(saved, (dict, *_SEQUENCES)):
            return self.new(saved, live, name)
        self._check_keys_are_defined(saved, name)
        makes = {}
        for key, item in members(saved):
            if type(item) in SCALARS and type(olds.get(key)) in SCALARS:
                continue
            if key in olds:
                makes[key] = self.place(item, olds[key], child(name, key)) or ready(olds[key])
            elif not is_literal(item):
                makes[key] = self.new(item, template and template(), child(name, key))
        return lambda: rebuilt(saved, {k: makes[k]() if k in makes else item for k, item in members(saved)})

    def _instance(self, saved: Instance, live: Any, name: str) -> Make | None:
        known = saved.kind.__qualname__ if isinstance(saved.kind, type) else None
        if type(live).__qualname__ != known or not instances.holds_data(type(live)):
            if known and not is_plain(live):
                raise unlike(name, saved, live)
            return self.new(saved, live, name)
        if id(live) in self._refilled:
            return None if self._refilled[id(live)][1] == saved.first_key else self.new(saved, live, name)
        _check_content(saved, type(live), name)
        if is_mutable := instances.is_mutable(live):
            self._refilled[id(live)] = (live, saved.first_key)
        olds = instances.attributes_of(live)
        added = {key: item for key, item in olds.items() if key not in saved.attributes and is_plain(item)}
        if added:
            names = some([shown(child(name, key)) for key in added])
            self.changes.warnings.append(f"the checkpoint lacks {names}, so the program's value is kept")
        content = self._merged(saved.content, instances.content_of(live), name, _factory_of(live))
        attributes = self._merged(saved.attributes, olds, name)
        if not is_mutable:
            return lambda: instances.build(type(live), content(), added | attributes())
        self.changes.certain(name, lambda: (content(), attributes()), lambda to: instances.refill(live, *to))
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
        """Plan a dict. A value that the program adds only later, such as its best loss, is put back."""
        self._check_keys_are_defined(saved, name)
        saved = objects.aligned(saved, live)
        added, removed = [key for key in live if key not in saved], [key for key in saved if key not in live]
        is_lost = _needs_live_value if not added else lambda item: not is_literal(item)
        objects.check_keys(name, added, [key for key in removed if is_lost(saved[key])])
        for key, item in saved.items():
            if make := self.place(item, live.get(key), where := child(name, key)):
                self.changes.certain(where, make, functools.partial(live.__setitem__, key))

    def _sequence(self, saved: Any, live: Any, name: str) -> Make | None:
        """Plan a sequence. It may have grown, by anything but what only the program can make."""
        if len(saved) < len(live) or _needs_live_value(list(saved)[len(live) :]):
            raise Mismatch(f"{shown(name)} has {len(live):,} items, but was saved with {len(saved):,}")
        make = self._merged(list(saved), live, name)
        if isinstance(live, tuple):
            return lambda: _same_or_rebuilt(live, make())
        self.changes.certain(name, make, lambda value: _refill(live, value))
        return None

    def _check_keys_are_defined(self, saved: Any, name: str) -> None:
        for key in saved if isinstance(saved, dict | set | frozenset) else ():
            if type(key) not in SCALARS and not is_literal(key):
                self.new(key, None, name)

    def new(self, saved: Any, like: Any, name: str, loosely: bool = False) -> Make:
        """Plan a value that shares no array with the live state. `like` is the live value in its place."""
        if isinstance(saved, ArrayRef):
            if name in self.session.hidden:
                self._meet_parameter(like, name)
            return self.arrays.new(saved, like, name, loosely)
        if isinstance(saved, OwnRef | ObjectRef):
            self.place(saved, like, name)
            return ready(like)
        if isinstance(saved, Unknown):
            raise _undefined(name, saved)
        if isinstance(saved, Kept):
            return ready(self._code(saved, like, name))
        if isinstance(saved, Instance):
            return self._new_instance(saved, like, name, loosely)
        if isinstance(saved, Composite):
            return self._new_composite(saved, like, name, loosely)
        if is_named_tuple(saved) and getattr(type(like), "_fields", None) == saved._fields:
            saved = tuple.__new__(type(like), saved)
        if is_literal(saved):
            return ready(saved)
        self._check_keys_are_defined(saved, name)
        likes = dict(members(like))
        makes = {
            key: self.new(item, likes.get(key, like if loosely else None), child(name, key), loosely)
            for key, item in members(saved)
        }
        return lambda: rebuilt(saved, {key: make() for key, make in makes.items()})

    def _code(self, saved: Kept, like: Any, name: str) -> Any:
        """Return the program's own function or class. Only a class that just holds data is found by name."""
        if saved.name.startswith(IN_STATE):
            found = self.session.in_state(saved.name.removeprefix(IN_STATE))
            return like if found is None or found is unwrapped(like)[0] else found
        if instances.is_code(like) and instances.code_name(like) == saved.name:
            return like
        if not saved.kind:
            self.changes.warnings.append(
                f"{shown(name)} was the function or class {shown(saved.name)}, which is not restored: "
                "a checkpoint holds no code"
            )
        return saved.kind or (like if instances.is_code(like) else None)

    def _new_instance(self, saved: Instance, like: Any, name: str, loosely: bool) -> Make:
        if isinstance(saved.kind, Unknown):
            raise _undefined(name, saved.kind)
        is_alike = type(like).__qualname__ == saved.kind.__qualname__ and instances.holds_data(type(like))
        _check_content(saved, kind := type(like) if is_alike else saved.kind, name)
        likes = (instances.content_of(like), instances.attributes_of(like)) if is_alike else (None, None)
        content = self.new(saved.content, likes[0], name, loosely)
        attributes = self.new(saved.attributes, likes[1], name, loosely)
        return lambda: instances.build(kind, content(), attributes())

    def _new_composite(self, saved: Composite, like: Any, name: str, loosely: bool) -> Make:
        parts = self.new(saved.parts, None, name)
        if saved.kind == "omegaconf":
            return lambda: configs.built(*parts())
        if saved.kind not in (jax_arrays.ARRAY, jax_arrays.KEY):
            return lambda: _moved(composites.put_together(saved.kind, parts()), like)

        def make() -> Any:
            try:
                jax_arrays.library()
                data, detail = parts()
                return jax_arrays.put_together(saved.kind, data, detail, None if loosely else like)
            except (ImportError, ValueError) as error:
                raise Mismatch(f"{shown(name)} could not be restored: {error}") from None

        return make


def _check_content(saved: Instance, kind: type, name: str) -> None:
    if not instances.holds_data(kind) or not instances.fits(kind, saved.content):
        raise Mismatch(f"{shown(name)} was saved when its class {kind.__name__} had another base class")


def _factory_of(live: Any) -> Make | None:
    """Return what makes a defaultdict's new items, which supply the functions that saved items had."""
    return live.default_factory if isinstance(live, defaultdict) else None


def _same_or_rebuilt(live: tuple[Any, ...], items: list[Any]) -> Any:
    is_same = len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True))
    return live if is_same else rebuilt(live, dict(enumerate(items)))


def _moved(value: Any, like: Any) -> Any:
    return value.to(like.device) if hasattr(value, "to") and hasattr(like, "is_cuda") else value


def _refill(container: Any, value: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(value)
