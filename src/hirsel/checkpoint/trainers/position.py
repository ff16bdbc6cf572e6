"""This module records a loop's place in its epoch, and brings a new iterator to that place.

A stock data loader cannot say where it is. But a pass over it is repeated if the random generators are as
they were when it began, and as they were before the fetches that drew from them. A resume repeats the pass up
to its place, and compares some of the last batches with their recorded checksums.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch.distributed as dist

from hirsel.checkpoint.errors import note, warn
from hirsel.checkpoint.state.generators import process_generators
from hirsel.checkpoint.trainers import loaders as loading
from hirsel.checkpoint.trainers.patches import Patches
from hirsel.model.text import counted

Values = dict[str, Any]
_PROBES = 8
"""The first batches and every eighth are checksummed, and the last eight checksums are kept."""
_READ_AHEAD = 2
"""A batch may have been loaded up to this many fetches before the one that gives it."""
_INEXACT = "so the run will differ from an unbroken one"


class Position:
    """A position records one pass over the training data. Make it just before the pass's iterator."""

    def __init__(self, loaders: Sequence[Any], batch_of: Callable[[Any], Any] = lambda item: item) -> None:
        self._loaders, self._batch_of = loaders, batch_of
        self._own = loading.generators_of(loaders)
        self._generators = process_generators() | self._own
        self._start: Values = {
            "generators": self._states(),
            "workers": [loading.has_kept_workers(loader) for loader in loaders],
            "loaders": [copy.deepcopy(loader.state_dict()) for loader in loading.stateful(loaders)],
        }
        self.taken = 0
        """This counts the batches that have been fetched."""
        self._iterator: Iterator[Any] = iter(())
        self._first_draws: Values = {}
        self._draws: deque[tuple[int, Values]] = deque(maxlen=2 * _READ_AHEAD)
        """These are the latest fetches that drew numbers, each with the generators' states before it."""
        self._probes: deque[tuple[int, str | None, tuple[Any, ...]]] = deque(maxlen=_PROBES)
        """Each is a batch's index and checksum, with the draws that led to it."""
        self._replay: _Replay | None = None

    def follow(self, iterator: Iterator[Any]) -> Self:
        """Become the iterator that the loop fetches from."""
        self._iterator = iterator
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        index = self.taken
        if replay := self._replay:
            self._set(replay.draws.get(index, {}))
            item = next(self._iterator)
            if index in replay.checksums:
                replay.differs |= replay.checksums[index] != loading.fingerprint(self._batch_of(item))
        else:
            before = self._states()
            item = next(self._iterator)
            drawn = {name: state for name, state in before.items() if state != self._generators[name].get()}
            if index == 0:
                self._first_draws = drawn
            elif drawn:
                self._draws.append((index, drawn))
            if index < _PROBES or index % _PROBES == 0:
                self._probes.append((index, loading.fingerprint(self._batch_of(item)), tuple(self._draws)))
        self.taken += 1
        return item

    def _states(self) -> Values:
        return {name: generator.get() for name, generator in self._generators.items()}

    def _set(self, states: Values) -> None:
        for name in states.keys() & self._generators.keys():
            self._generators[name].set(states[name])

    def values(self, length: int | None) -> Values:
        """Return what a checkpoint keeps. `length` is the epoch's number of batches, if that is known."""
        draws = dict(self._draws) | {at: drawn for _, _, each in self._probes for at, drawn in each}
        return {
            "taken": self.taken,
            "length": length,
            "ranks": _ranks(),
            "start": self._start,
            "draws": draws | {0: self._first_draws},
            "checksums": {index: checksum for index, checksum, _ in self._probes},
            "generators": {name: generator.get() for name, generator in self._own.items()},
        }

    def set_generators(self, saved: Values) -> None:
        """Leave the loaders' own generators as they were at the save."""
        self._set(saved["generators"])

    def replay(self, saved: Values, restart: Callable[[], Iterator[Any]]) -> None:
        """Go to a saved place. `restart` begins a new pass that this follows, and returns what to fetch from.

        It first tries to load only the last batches. Their checksums show whether they depend on the earlier
        ones, as they do when workers draw random numbers. Then it loads them all. Every rank must call this.
        """
        self._start, self._first_draws = saved["start"], saved["draws"][0]
        checksums, skipped = saved["checksums"], 0
        if (unit := loading.skipping_unit(self._loaders)) and None not in checksums.values():
            skipped = max(min(checksums, default=saved["taken"]) - _READ_AHEAD, 0) // unit * unit
        differs = self._repeat(saved, restart, skipped)
        if _on_any_rank(differs and skipped > 0):
            note(f"loading the epoch's first {saved['taken']:,} batches again, as later ones depend on them")
            differs = self._repeat(saved, restart, 0)
        self.set_generators(saved)
        draws = sorted(each for each in saved["draws"].items() if each[0])
        self._draws.extend(draws)
        if differs:
            whose = f" of rank {dist.get_rank()}" if _ranks() > 1 else ""
            warn(
                f"the training data{whose} is not what it was "
                f"before the checkpoint, {_INEXACT}. The usual causes are a missing seed, changed files, and "
                "persistent workers that draw random numbers"
            )
            return
        for index, checksum in sorted(checksums.items()):
            led_to_it = [each for each in draws if each[0] <= index][-2 * _READ_AHEAD :]
            self._probes.append((index, checksum, tuple(led_to_it)))

    def _repeat(self, saved: Values, restart: Callable[[], Iterator[Any]], skipped: int) -> bool:
        """Repeat the pass without its first batches, and say whether it came out differently."""
        replay = self._replay = _Replay(saved["draws"] | {skipped: self._first_draws}, saved["checksums"])
        with Patches() as patches:
            for loader, running in zip(self._loaders, self._start["workers"], strict=False):
                loading.keep_workers(loader, False)
                sampler = loading.SkippingSampler(patches, loader) if skipped else None
                loading.keep_workers(loader, running)
                if sampler is not None:
                    sampler.count = skipped
            for loader, state in zip(loading.stateful(self._loaders), self._start["loaders"], strict=False):
                loader.load_state_dict(copy.deepcopy(state))
            self._set(self._start["generators"])
            self.taken, source = skipped, restart()
            try:
                while self.taken < saved["taken"]:
                    next(source)
            except StopIteration:
                replay.differs = True
        self._replay = None
        return replay.differs


class _Replay:
    """This is what a repeated pass needs at each batch, and whether any batch has differed."""

    def __init__(self, draws: dict[int, Values], checksums: dict[int, str | None]) -> None:
        self.draws, self.checksums, self.differs = draws, checksums, False


def fitted(saved: Values, length: int | None, window: int) -> Values:
    """Return a saved place as it is, or the like place if the ranks or the epoch's length have changed.

    `window` is the number of batches in a step.
    """
    ranks, before = _ranks(), saved["length"]
    if (saved["ranks"], before) == (ranks, length):
        return saved
    if before and length:
        taken = min(saved["taken"] * length // before, length - 1)
    else:
        taken = saved["taken"] * saved["ranks"] // ranks
    if is_first_rank():
        if saved["ranks"] != ranks:
            change = f"the checkpoint is of {counted(saved['ranks'], 'rank')} and the run has {ranks}"
        else:
            change = f"an epoch had {before or 'uncounted'} batches and now has {length or 'uncounted ones'}"
        warn(f"{change}, {_INEXACT}. It carries on from about the same place in the epoch")
    return saved | {"taken": taken // window * window, "draws": {0: saved["draws"][0]}, "checksums": {}}


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_first_rank() -> bool:
    return _ranks() == 1 or dist.get_rank() == 0


def _on_any_rank(found: bool) -> bool:
    if _ranks() == 1:
        return found
    votes = [False] * _ranks()
    dist.all_gather_object(votes, found)
    return any(votes)
