"""This module recognises the results of `state_dict()`, where a state should hold the objects themselves."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from hirsel.checkpoint.format.tree import child, shown
from hirsel.checkpoint.state import tensors, torch_internals

MODULE, GENERATOR = "a module", "a random generator"
PART = "part of an optimizer"
_MOMENTS = frozenset({"exp_avg", "square_avg", "sum", "ax", "prev", "variance", "row_var"})
"""Each of PyTorch's optimizers that counts a parameter's steps keeps one of these for it too."""
_PYTHON_WORDS, _TORCH_BYTES = 625, 5056
_KEYS = {
    "an optimizer": ("state", "param_groups"),
    "a scheduler": ("last_epoch", "_last_lr"),
    "a GradScaler": ("scale", "growth_factor", "_growth_tracker"),
    "a Sampler": ("position", "samples", "seed", "shuffle"),
    GENERATOR: ("bit_generator", "state"),
}


def source_of(mapping: Any) -> str | None:
    """Say what kind of object a dict is the state of, if any."""
    for source, keys in _KEYS.items():
        if keys[0] in mapping and all(key in mapping for key in keys):
            return source
    if _is_part_of_optimizer_state(mapping):
        return PART
    return MODULE if torch_internals.is_module_state(mapping) else None


def _is_part_of_optimizer_state(mapping: Any) -> bool:
    """Say whether a dict is a group or the `"state"` of an optimizer, with numbers for its parameters."""
    if type(mapping) is not dict or not mapping or (torch := tensors.imported()) is None:
        return False
    if "lr" in mapping and type(numbers := mapping.get("params")) is list:
        return len(mapping) > 2 and bool(numbers) and all(type(each) is int for each in numbers)
    key, first = next(iter(mapping.items()))
    if type(key) is not int or type(first) is not dict:
        return False
    has_steps = isinstance(first.get("step"), torch.Tensor)
    return "momentum_buffer" in first or (has_steps and not _MOMENTS.isdisjoint(first))


def of_generators(state: Any, name: str = "", depth: int = 3) -> Iterator[str]:
    """Warn of generators' states. This must come before a resume, while a global one's can still be told."""
    for key, item in state.items():
        if type(item) is dict and depth and not source_of(item):
            yield from of_generators(item, child(name, key), depth - 1)
        elif _is_generator_state(item) and not _is_global_state(item):
            yield warning(child(name, key), GENERATOR)


def _is_generator_state(value: Any) -> bool:
    """Say whether a value looks like the state of a generator of PyTorch, of Python or of legacy NumPy."""
    if type(value) is tuple:
        kinds = [type(each).__name__ for each in value[:6]]
        if kinds[:2] == ["int", "tuple"]:
            return len(value) == 3 and len(value[1]) == _PYTHON_WORDS
        return kinds == ["str", "ndarray", "int", "int", "float"] and value[0] == "MT19937"
    torch = tensors.imported()
    is_bytes = torch and type(value) is torch.Tensor and value.dtype is torch.uint8
    return bool(is_bytes and value.layout is torch.strided and value.shape == (_TORCH_BYTES,))


def _is_global_state(value: Any) -> bool:
    """Say whether a generator's state is that of a global one, which is restored in any case."""
    if type(value) is not tuple:
        return bool(value.cpu().equal(tensors.imported().get_rng_state()))
    if type(value[0]) is int:
        return value == random.getstate()
    return np.array_equal(value[1], np.random.get_state(legacy=False)["state"]["key"])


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
