"""These records hold what `--gpu auto` has seen of one user's runs of one program."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Run(Struct, frozen=True, array_like=True):
    """A run is one task's use of GPU memory, by the rank that used most, in its latest attempt."""

    job: int
    index: int
    state: Literal["running", "succeeded", "outgrown"]
    peak_bytes: int
    """This is 0 if no reading showed it."""
    held_bytes: int
    allowance_bytes: int
    """This is what a share on its card sets aside for the CUDA context."""
    at_cap: bool = False
    """It took all that its framework was allowed, so its peak does not say what it needs."""
    outgrown_bytes: int = 0
    """This is the largest slice that has been too small for the task."""


class Program(Struct, kw_only=True, omit_defaults=True):
    """This is the record of one user's latest runs of one program."""

    user: str
    name: str
    used_at: float = 0.0
    runs: list[Run] = []
    """The one that changed last comes last."""
    unmeasured: str | None = None
    """This says why its latest task taught nothing, if that is so."""


def program_key(user: str, name: str) -> str:
    return f"{user}\n{name}"
