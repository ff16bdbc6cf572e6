"""This module looks into data loaders and their batches, and makes a loader leave out its first batches."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from hirsel.checkpoint.state import torch_internals
from hirsel.checkpoint.state.generators import Generator, generator_of
from hirsel.checkpoint.state.wrappers import is_stateful
from hirsel.checkpoint.trainers.patches import Patches

_PARTS = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 2000, 32, 8
"""These bound the search for generators, which must not go through a data set's samples."""


def _inner(loader: Any) -> Any:
    """Return PyTorch's loader within one of accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def generators_of(loaders: Sequence[Any]) -> dict[str, Generator]:
    """Return the generators of the loaders, and of their samplers, data sets, transforms and collators."""
    found: dict[str, Generator] = {}
    queue: deque[tuple[str, Any]] = deque()
    for number, loader in enumerate(map(_inner, loaders)):
        if isinstance(loader, torch.utils.data.DataLoader):
            queue += ((f"{number}.{part}", getattr(loader, part)) for part in _PARTS)
        else:
            queue.append((str(number), loader))
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if id(value) in seen or value is None or isinstance(value, str | float | type | types.ModuleType):
            continue
        seen[id(value)] = value
        if generator := generator_of(value):
            found[name] = generator
        elif isinstance(value, list | tuple):
            queue += ((f"{name}.{at}", item) for at, item in enumerate(value) if len(value) <= _MOST_ITEMS)
        elif not isinstance(value, torch.Tensor):
            queue += ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
    return found


def stateful(loaders: Sequence[Any]) -> list[Any]:
    return [loader for loader in map(_inner, loaders) if is_stateful(loader)]


def has_kept_workers(loader: Any) -> bool:
    """Say whether persistent workers are running. Such a loader draws no seed when its next pass begins."""
    loader = _inner(loader)
    return bool(getattr(loader, "persistent_workers", False) and torch_internals.has_workers(loader))


def keep_workers(loader: Any, running: bool) -> None:
    """Start or end a loader's persistent workers, if it has that option."""
    loader = _inner(loader)
    if not getattr(loader, "persistent_workers", False):
        return
    if not running:
        torch_internals.end_workers(loader)
    elif not has_kept_workers(loader):
        iter(loader)


def skipping_unit(loaders: Sequence[Any]) -> int | None:
    """Return the number of batches whose multiples can be left out unloaded, or `None` if none can."""
    loader = _inner(loaders[0])
    if (
        len(loaders) > 1
        or not isinstance(loader, torch.utils.data.DataLoader)
        or isinstance(loader.dataset, torch.utils.data.IterableDataset)
        or loader.batch_sampler is None
        or is_stateful(loader)
        or hasattr(loaders[0], "slice_fn")  # accelerate sends each batch from rank 0 to the others
    ):
        return None
    return max(loader.num_workers, 1)  # so that each batch goes to the worker that had it


class SkippingSampler:
    """This takes a batch sampler's place in its loader, and leaves out the first `count` batches once."""

    def __init__(self, patches: Patches, loader: Any) -> None:
        self._sampler, self.count = _inner(loader).batch_sampler, 0
        patches.set(_inner(loader), "batch_sampler", self)

    def __iter__(self) -> Iterator[Any]:
        count, self.count = self.count, 0
        yield from itertools.islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def fingerprint(batch: Any) -> str | None:
    """Return a checksum of a batch's tensors, arrays and plain values, or `None` if it shows none."""
    digest, parts = xxhash.xxh3_64(), 0
    for part in _contents(batch, 0):
        digest.update(part)
        parts += 1
    return digest.hexdigest() if parts else None


def _contents(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(RuntimeError, TypeError):  # sparse and nested tensors have no such bytes
            yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif depth < _DEEPEST and not callable(value):
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item, depth + 1)
