"""This module wraps methods of a framework's objects, for the length of one training."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

FRAMEWORKS = ("transformers", "lightning", "pytorch_lightning")


class Patches(contextlib.ExitStack[bool | None]):
    """These are changes to single objects, never to their classes. They are undone on exit."""

    def set(self, target: Any, name: str, value: Any) -> None:
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have calls of a method go to `wrapper`, with the method as a first argument."""
        self.set(target, name, functools.partial(wrapper, getattr(target, name)))


def is_users(owner: Any, *hooks: str) -> bool:
    """Say whether an object has its own code for one of these hooks, and not a framework's."""
    origins = (str(getattr(getattr(owner, hook), "__module__", "")).partition(".")[0] for hook in hooks)
    return any(origin not in FRAMEWORKS for origin in origins)
