"""Random generators: the process's own, and those that a state holds."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hirsel.checkpoint.state import tensors

PYTHON, NUMPY, TORCH, CUDA = "<random>", "<numpy.random>", "<torch>", "<torch.cuda>"


@dataclass(frozen=True)
class Generator:
    get: Callable[[], Any]
    """Its state, as a plain value."""
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    """From a number of 63 bits."""


def generator_of(value: Any) -> Generator | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(value.getstate, value.setstate, value.seed)
    if module := sys.modules.get("numpy.random"):
        if isinstance(value, module.RandomState):
            return _legacy(value)
        if isinstance(value, module.Generator | module.BitGenerator):
            return _bits(getattr(value, "bit_generator", value))
    if (torch := tensors.imported()) and isinstance(value, torch.Generator):
        return _torch(value)
    return None


def process_generators(starting_cuda: bool = False) -> dict[str, Generator]:
    """`starting_cuda` includes the card's generator even if the program has not used a card yet."""
    found = {PYTHON: Generator(random.getstate, random.setstate, random.seed), NUMPY: _legacy(np.random)}
    if torch := tensors.imported():
        found[TORCH] = _torch(torch.default_generator)
        if (starting_cuda or torch.cuda.is_initialized()) and (card := tensors.usual_card()) is not None:
            found[CUDA] = _torch(torch.cuda.default_generators[card])
    return found


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _legacy(source: Any) -> Generator:
    def seed(number: int) -> None:
        bits = getattr(np.random, source.get_state(legacy=False)["bit_generator"])
        source.set_state(np.random.RandomState(bits(number)).get_state(legacy=False))

    return Generator(lambda: _plain(source.get_state(legacy=False)), source.set_state, seed)


def _bits(source: Any) -> Generator:
    def put(state: Any) -> None:
        source.state = state

    return Generator(lambda: _plain(source.state), put, lambda number: put(type(source)(number).state))


def _torch(source: Any) -> Generator:
    torch = tensors.imported()
    return Generator(
        lambda: source.get_state().numpy().tobytes(),
        lambda state: source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        source.manual_seed,
    )
