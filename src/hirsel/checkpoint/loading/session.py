"""This module holds what all the matchers of one resume share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hirsel.checkpoint.format.hidden import Hidden
from hirsel.checkpoint.format.tree import OwnRef
from hirsel.checkpoint.state import modules
from hirsel.checkpoint.state.baselines import remember
from hirsel.checkpoint.state.hidden import key_of
from hirsel.checkpoint.state.wrappers import unwrapped

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher


@dataclass
class Session:
    """A session knows the saved hidden state, and the live objects that the matchers have met so far."""

    hidden: dict[str, Hidden]
    whole: bool
    """This is false for `load`, which restores only what `state_dict()` holds."""
    same_ranks: bool
    restore_own: Callable[[OwnRef, Any, str], None]
    every_ranks: Callable[[OwnRef], list[tuple[Matcher, Any]]]
    """This gives a value of each old rank that this rank may need, with the matcher of its arrays."""
    roots: list[tuple[str, Any]] = field(default_factory=list)
    deferred: list[Callable[[], None]] = field(default_factory=list)
    """These plan the optimizers that need parameters of modules which may come later in the state."""
    _by_key: dict[str, Any] = field(default_factory=dict)
    _ids: set[int] = field(default_factory=set)
    _listed: int = 0

    def meet(self, name: str, value: Any) -> None:
        """Note a live object, before anything changes it."""
        self.roots.append((name, value))
        if self.whole:
            remember(value)

    def plan_deferred(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()

    def holds(self, parameter: Any) -> bool:
        """Say whether a parameter belongs to one of the modules that have been met."""
        self._index_new_roots()
        return id(parameter) in self._ids

    def in_state(self, key: str | None) -> Any:
        """Return the live object or parameter that has this key, or `None`."""
        self._index_new_roots()
        return self._by_key.get(key or "")

    def _index_new_roots(self) -> None:
        for name, value in self.roots[self._listed :]:
            self._by_key[name] = unwrapped(value)[0]
            for path, _, part in (
                modules.parts_of(modules.nodes_of(value)) if modules.is_module(value) else ()
            ):
                self._by_key[key_of(name, path)] = part
                self._ids.add(id(part))
        self._listed = len(self.roots)
