"""This module reads and sets random generators: the process's own, and those that a state holds."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hirsel.checkpoint.format import tree
from hirsel.checkpoint.state import tensors

PYTHON, NUMPY, TORCH, CUDA = "<random>", "<numpy.random>", "<torch>", "<torch.cuda>"
_SEEDS = "seed_sequence"
_CARDS = "<torch.cuda cards>"
"""A rank that uses several cards saves their indices under this name, and a generator for each."""


@dataclass(frozen=True)
class Generator:
    """This is one interface to a random generator of Python, NumPy or PyTorch."""

    get: Callable[[], Any]
    """This returns the state, as a plain value."""
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    """This takes a number of 63 bits."""


def generator_of(value: Any) -> Generator | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(value.getstate, value.setstate, value.seed)
    if isinstance(value, np.random.RandomState):
        return _legacy(value)
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        return _bits(getattr(value, "bit_generator", value))
    if isinstance(value, np.random.SeedSequence):
        return _seeds(value)
    if (torch := tensors.imported()) and isinstance(value, torch.Generator):
        return _torch(value)
    return None


def is_subclassed(value: Any) -> bool:
    """Say whether a value is a generator of a class that may keep attributes beside the library's state."""
    package = type(value).__module__.partition(".")[0]
    return package not in ("random", "numpy", "torch") and generator_of(value) is not None


def process_generators() -> dict[str, Generator]:
    """Return the process's global generators on the host, by the names that they are saved under."""
    found = {PYTHON: Generator(random.getstate, random.setstate, random.seed), NUMPY: _legacy(np.random)}
    if torch := tensors.imported():
        found[TORCH] = _torch(torch.default_generator)
    return found


def global_states() -> dict[str, Any]:
    """Return the state of every global generator, on the host and on each card that this rank uses."""
    states = {name: each.get() for name, each in process_generators().items()}
    torch = tensors.imported()
    if torch and torch.cuda.is_initialized() and (usual := tensors.usual_card()) is not None:
        states[CUDA] = _on_card(usual).get()
        if len(cards := _cards_in_use(usual)) > 1:
            states[_CARDS] = cards
            states |= {_nth_card(number): _on_card(card).get() for number, card in enumerate(cards)}
    return states


def global_generators(saved: Mapping[str, Any]) -> dict[str, Generator]:
    """Return the generator that takes each of the saved global states, which are still encoded."""
    found = process_generators()
    if CUDA in saved and (torch := tensors.imported()) and (usual := tensors.usual_card()) is not None:
        cards = tree.decode(saved[_CARDS]) if _CARDS in saved else []
        # A new attempt may hold its cards under other indices. Until it has used them all, nothing shows
        # that, and so the saved indices stand.
        if cards and len(now := _cards_in_use(usual)) == len(cards):
            cards = now
        visible = torch.cuda.device_count()
        found |= {_nth_card(number): _on_card(card) for number, card in enumerate(cards) if card < visible}
        if usual not in cards:
            found[CUDA] = _on_card(usual)
    return {name: each for name, each in found.items() if name in saved}


def _nth_card(number: int) -> str:
    return f"<torch.cuda {number}>"


def _on_card(card: int) -> Generator:
    """Return a card's generator. Its state is in host memory, so using it opens no CUDA context."""
    return _torch(tensors.imported().cuda.default_generators[card])


def _cards_in_use(usual: int) -> list[int]:
    """Return the cards on which this rank holds memory, or has drawn numbers and since freed its memory."""
    cuda = tensors.imported().cuda
    return [
        card
        for card in range(cuda.device_count())
        if card == usual or cuda.memory_reserved(card) or _has_drawn(cuda.default_generators[card])
    ]


def _has_drawn(source: Any) -> bool:
    fresh = tensors.imported().Generator(source.device).manual_seed(source.initial_seed())
    return not fresh.get_state().equal(source.get_state())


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
    """Wrap a bit generator, with the seed sequence that `spawn()` needs and that `state` leaves out."""

    def get(source: Any = source) -> Any:
        seeds = getattr(source, "seed_seq", None)
        has_seeds = isinstance(seeds, np.random.SeedSequence)
        return _plain(source.state) | ({_SEEDS: _seeds(seeds).get()} if has_seeds else {})

    def put(state: Any) -> None:
        source.state = {key: item for key, item in state.items() if key != _SEEDS}
        if _SEEDS in state and isinstance(seeds := getattr(source, "seed_seq", None), np.random.SeedSequence):
            _seeds(seeds).set(state[_SEEDS])

    return Generator(get, put, lambda number: put(get(type(source)(number))))


def _seeds(source: Any) -> Generator:
    def put(state: Any) -> None:
        source.__init__(**state)

    return Generator(lambda: _plain(source.state), put, lambda number: put({"entropy": number}))


def _torch(source: Any) -> Generator:
    torch = tensors.imported()
    return Generator(
        lambda: source.get_state().numpy().tobytes(),
        lambda state: source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        source.manual_seed,
    )
