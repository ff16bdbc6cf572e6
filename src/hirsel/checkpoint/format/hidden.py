"""These are the parts of a rank's record that hold what objects keep outside their `state_dict()`."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

Status = Literal["same", "changed", "removed", "lost"]
"""This compares a value with what it was when the program first showed it. A `lost` one cannot be stored."""


class Held(Struct, array_like=True, gc=False):
    """This is one attribute. One that is the `same` and has no array in it is saved as its outline alone."""

    status: Status
    outline: str
    """This tells values apart by everything except the contents of their arrays and generators."""
    node: Any = None


class Part(Struct, array_like=True, frozen=True):
    """This describes a submodule, a parameter or a buffer of a module."""

    role: Literal["module", "parameter", "buffer", "lazy", "sharded"]
    kind: str
    """This is a submodule's class, or a tensor's element type."""
    shape: tuple[int, ...]
    first_path: str
    """This is the first path at which the module has this very object."""


class Hidden(Struct, omit_defaults=True):
    """This is all that one module, optimizer, scheduler or parameter of the state keeps to itself."""

    held: dict[str, dict[str, Held]] = {}
    """These are the attributes, by the id of their holder."""
    growth: dict[str, Part | None] = {}
    """These are the parts of a module that training has added, changed or removed, by path."""
    groups: list[list[str | None]] = []
    """These are the keys of an optimizer's parameters in the state, group by group."""
    regrouped: bool = False
    """This says that training has changed which parameters an optimizer has, or where a module has them."""
    buckets: dict[str, list[int]] = {}
    """These are the orders of the buckets of each DDP within a module, by path."""
    kind: str = ""
    """This is the name of an optimizer's or a scheduler's class, which its `state_dict()` does not show."""
