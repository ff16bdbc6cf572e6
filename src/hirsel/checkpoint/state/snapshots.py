"""This module recognises the results of `state_dict()`, where a state should hold the objects themselves."""

from __future__ import annotations

from typing import Any

from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.state import torch_internals

MODULE = "a module"
_KEYS = {
    "an optimizer": ("state", "param_groups"),
    "a scheduler": ("last_epoch", "_last_lr"),
    "a GradScaler": ("scale", "growth_factor", "_growth_tracker"),
    "a Sampler": ("position", "samples", "seed", "shuffle"),
    "a random generator": ("bit_generator", "state"),
}


def source_of(mapping: Any) -> str | None:
    """Say what kind of object a dict is the state of, if any."""
    for source, keys in _KEYS.items():
        if keys[0] in mapping and all(key in mapping for key in keys):
            return source
    return MODULE if torch_internals.is_module_state(mapping) else None


def warning(name: str, source: str) -> str:
    flaw = (
        "Only its tensors are restored, and not the module's attributes or gradients"
        if source == MODULE
        else "Training does not update it, and a resume does not load it into that object"
    )
    return (
        f"{shown(name) if name else 'the state'} is a snapshot of {source}'s state. {flaw}; "
        "put the object itself into the state"
    )
