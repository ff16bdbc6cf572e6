"""This module applies a resume's changes to the state.

Either every rank makes all of them, or none makes any.

Values are built first, which touches nothing. Then come the changes that run the program's own code, each
of which can be undone. Last come those that cannot fail, such as copying into arrays.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hirsel.checkpoint.errors import CheckpointError, Mismatch, cause, warn
from hirsel.checkpoint.format.tree import is_named_tuple, members, rebuilt, shown
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.state import instances, tensors, wrappers

Make = Callable[[], Any]
"""Such a function builds a value, once the checkpoint's bytes have been read and verified."""


def ready(value: Any) -> Make:
    return lambda: value


def copied(state: Any, to_host: bool = False) -> Any:
    """Copy only arrays and containers, since a live object within is restored in its own right."""
    if (torch := tensors.imported()) and isinstance(state, torch.Tensor):
        if torch.nn.parameter.is_lazy(state):
            return state
        stays = not to_host or tensors.is_distributed(state)
        return state.detach().clone() if stays else state.detach().to("cpu", copy=True)
    if instances.is_code(state) or wrappers.is_stateful(state):
        return state
    if instances.holds_data(type(state)):
        parts = (instances.content_of(state), instances.attributes_of(state))
        return instances.build(type(state), *(copied(part, to_host) for part in parts))
    if not (inner := {key: copied(item, to_host) for key, item in members(state)}):
        return copy.deepcopy(state)
    if isinstance(state, tuple) and not is_named_tuple(state):  # `torch.Size` keeps its type
        return type(state)(inner.values())
    return rebuilt(state, inner)


@dataclass
class _Change:
    name: str
    make: Make
    apply: Callable[[Any], object]
    backup: Make | None
    """This returns what to `apply` in order to undo the change."""
    value: Any = None


class Changes:
    """This is a transaction on the state. A `risky` change can fail and be undone; a `certain` one cannot."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []
        self._undo_planning: list[Callable[[], object]] = []
        self.warnings: list[str] = []
        """These say what is not restored. They are shown only if the changes are made."""

    def certain(self, name: str, make: Make, apply: Callable[[Any], object]) -> None:
        self._changes.append(_Change(name, make, apply, None))

    def risky(self, name: str, make: Make, apply: Callable[[Any], object], backup: Make) -> None:
        self._changes.append(_Change(name, make, apply, backup))

    def made(self, undo: Callable[[], object]) -> None:
        """Note a change of structure that planning had to make at once."""
        self._undo_planning.append(undo)

    def abandon(self) -> None:
        """Undo what planning changed, unless the changes have been applied."""
        while self._undo_planning:
            self._undo_planning.pop()()

    def apply(self, channel: Channel, fill_arrays: Callable[[], None]) -> None:
        with channel.together("building the saved values"):
            for change in self._changes:
                change.value = _guarded(change, change.make)
        undo: list[tuple[_Change, Any]] = []
        try:
            with channel.together("loading the saved values"):
                for change in self._changes:
                    if change.backup:
                        undo.append((change, _guarded(change, change.backup)))
                        _guarded(change, change.apply, change.value)
        except BaseException:
            for change, before in reversed(undo):
                try:
                    change.apply(before)
                except Exception as error:
                    warn(f"{shown(change.name)} would not take its own state back: {cause(error)}")
            raise
        undo.clear()
        self._undo_planning.clear()
        with channel.together("filling the arrays"):
            fill_arrays()
            for change in self._changes:
                if not change.backup:
                    change.apply(change.value)
        self._changes.clear()


def _guarded(change: _Change, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise Mismatch(f"{shown(change.name)} could not be restored: {cause(error)}") from error
