"""This module notices what a program's callbacks, trainer and data keep unsaved, so that a resume names it.

It is not restored, since such attributes as often describe the process, like a timer or a count of its steps.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from hirsel.checkpoint.errors import some, warn
from hirsel.checkpoint.format.shard import checksum
from hirsel.checkpoint.trainers.attributes import plain_attributes
from hirsel.checkpoint.trainers.patches import FRAMEWORKS, is_users

_ITEMS, _DEPTH = 16, 3
"""A change is looked for in this many items at each level of an attribute, to this depth."""


def by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Name each callback after its class, with a mark for each earlier one of that class."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "#"
        named[name] = callback
    return named


class UnsavedAttributes:
    """These are the attributes that nothing saves, as of the first step."""

    def __init__(self, callbacks: Iterable[Any], others: Callable[[], Iterable[Any]] = tuple) -> None:
        """`others` gives the trainer, and its current data module and data sets."""
        self._others = others
        self._callbacks = {name: each for name, each in by_name(callbacks).items() if _saves_nothing(each)}
        self._first = self._checksums()

    def _checksums(self) -> dict[str, str]:
        owners = {name: plain_attributes(each) for name, each in by_name(self._others()).items()}
        owners |= {name: vars(callback) for name, callback in self._callbacks.items()}
        return {
            f"{name}.{key}": checksum(ascii(_sample(value, _DEPTH)).encode())
            for name, attributes in owners.items()
            for key, value in attributes.items()
        }

    def changed(self) -> dict[str, str]:
        """Return a checksum of each attribute that training has changed."""
        return {name: now for name, now in self._checksums().items() if now != self._first.get(name)}

    def warn_of(self, changed: Mapping[str, str]) -> None:
        """Name those that had changed by the save, and that the resume has not brought back."""
        if lost := [name for name, saved in changed.items() if saved != self._first.get(name)]:
            warn(
                f"{some(lost)} changed in training and could not be restored. If the run depends on that, "
                "it will differ from an unbroken one; keep it in resumable's state, or give a callback or a "
                "data module state_dict() and load_state_dict()"
            )


def _saves_nothing(callback: Any) -> bool:
    """Say whether a callback is the program's own, and neither defines nor inherits a way to save."""
    kinds = type(callback).__mro__
    savers = [kind for kind in kinds if {"state_dict", "state"} & vars(kind).keys()]
    return (
        kinds[0].__module__.partition(".")[0] not in FRAMEWORKS
        and all(kind.__name__ == "Callback" for kind in savers)
        and not any(kind.__name__ in ("ProgressBar", "ProgressCallback") for kind in kinds)
        and not (hasattr(callback, "on_save_checkpoint") and is_users(callback, "on_save_checkpoint"))
    )


def _sample(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return value.flat[:_ITEMS].tolist()
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
        return value.detach().flatten()[:_ITEMS].tolist()
    if isinstance(value, torch.nn.Module):
        value = list(value.parameters())
    if isinstance(value, set):  # whose order differs between processes
        return len(value)
    if depth and isinstance(value, Mapping | list | tuple | deque):
        items = value.values() if isinstance(value, Mapping) else value
        return len(value), [_sample(item, depth - 1) for item in itertools.islice(items, _ITEMS)]
    return type(value).__name__
