"""This module gives a data order that resumes exactly, at any rank count."""

from __future__ import annotations

import importlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hirsel.checkpoint.arguments import checked_count
from hirsel.checkpoint.format.shard import checksum
from hirsel.checkpoint.ranks.finding import find, place_in
from hirsel.checkpoint.state.generators import process_generators
from hirsel.model.errors import BadRequest


class Sampler:
    """A sampler yields batches endlessly. Put it in the state, and call `next(sampler)` once a step.

    The epochs lie end to end, each in an order of its own. A step takes the next `batch_size` samples,
    counted over all ranks, and deals them out. So every batch is full, each sample comes once an epoch, and
    a step sees the same samples whatever the rank count.
    """

    def __init__(
        self, data: Sized | int, batch_size: int, *, shuffle: bool = True, seed: int = 0, comm: Any = None
    ) -> None:
        self._rank, self._ranks = place_in(find(comm))
        self._samples = checked_count(
            len(data) if isinstance(data, Sized) else data, "the data's length", 1, 2**62
        )
        self.batch_size = checked_count(batch_size, "batch_size, over all ranks,", self._ranks, 2**31)
        self._shuffle, self._seed = bool(shuffle), checked_count(seed, "seed", 0, 2**63 - 1)
        self._position = 0
        """This counts the samples that all the ranks have taken, over all epochs."""
        self._order: tuple[tuple[int, int], NDArray[Any]] | None = None

    @property
    def epoch(self) -> int:
        """Return how many epochs are complete."""
        return self._position // self._samples

    def __iter__(self) -> Sampler:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data"):
            raise BadRequest(
                "a DataLoader reads ahead of the training, so a checkpoint would skip samples; "
                "use sampler.batches(dataset, num_workers=...)"
            )
        return self

    def __next__(self) -> list[int]:
        """Return this rank's indices for the next step."""
        indices = self._indices(self._position)
        self._position += self.batch_size
        return indices

    def _indices(self, position: int) -> list[int]:
        places = np.arange(position + self._rank, position + self.batch_size, self._ranks)
        epochs, indices = np.divmod(places, self._samples)
        for epoch in range(epochs[0], epochs[-1] + 1) if self._shuffle else ():
            indices[epochs == epoch] = self._permutation(epoch)[indices[epochs == epoch]]
        return indices.tolist()  # type: ignore[no-any-return]

    def _permutation(self, epoch: int) -> NDArray[Any]:
        if self._order is None or self._order[0] != (self._seed, epoch):
            # NumPy promises that RandomState's stream never changes, which it does not for Generator's.
            generator = np.random.RandomState([*divmod(self._seed, 2**32), *divmod(epoch, 2**32)])
            self._order = (self._seed, epoch), generator.permutation(self._samples)
        return self._order[1]

    def batches(self, dataset: Any, **options: Any) -> Iterator[Any]:
        """Yield batches from a PyTorch `DataLoader` with these options. One counts only once it is yielded.

        In workers, the random generators are seeded anew for each batch, so augmentation resumes too.
        """
        torch = importlib.import_module("torch")
        if options.get("in_order") is False:
            raise BadRequest("batches that arrive out of order cannot be resumed; leave in_order alone")
        start = _WorkerInit(options.pop("worker_init_fn", None))
        while True:
            expected, seed = self._position, self._seed
            orders = (
                (int(checksum(f"{seed} {position} {self._rank}".encode()), 16) >> 1, self._indices(position))
                for position in itertools.count(expected, self.batch_size)
            )
            # With no generator of its own, making the iterator would draw from the program's.
            loader = torch.utils.data.DataLoader(
                _SeededDataset(dataset),
                batch_sampler=orders,
                generator=torch.Generator(),
                worker_init_fn=start,
                **options,
            )
            for batch in loader:
                self._position = expected = expected + self.batch_size
                yield batch
                if (self._position, self._seed) != (expected, seed):  # it was resumed meanwhile
                    break

    def state_dict(self) -> dict[str, int]:
        return {
            "position": self._position,
            "samples": self._samples,
            "seed": self._seed,
            "shuffle": self._shuffle,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["samples"] != self._samples:
            raise BadRequest(f"the data has {self._samples:,} samples, and had {state['samples']:,}")
        self._position, self._seed, self._shuffle = state["position"], state["seed"], bool(state["shuffle"])


class _SeededDataset:
    """This wraps a dataset, and seeds a worker's random generators before each batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitems__(self, order: tuple[int, list[int]]) -> Any:
        seed, indices = order
        if importlib.import_module("torch.utils.data").get_worker_info():
            for generator in process_generators().values():
                generator.seed(seed)
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]


class _WorkerInit:
    """This makes a loader's worker ignore SIGTERM unless its rank sent it.

    Launchers signal workers too, and one that died of it would fail its rank before the save.
    """

    def __init__(self, then: Any) -> None:
        self._then, self._rank_pid = then, os.getpid()

    def __call__(self, number: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=self._exit_on_ranks_signal, daemon=True).start()
        if self._then:
            self._then(number)

    def _exit_on_ranks_signal(self) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self._rank_pid:
            continue
        os._exit(0)
