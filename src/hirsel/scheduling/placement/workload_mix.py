"""This module learns what kinds of GPU job the pool gets, and slowly forgets those that stop coming."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from hirsel.model.jobs.spec import MILLION, GpuRequest, ResourceRequest
from hirsel.scheduling.placement.node_shapes import has_shape

MAX_KINDS = 96
DECAY_AFTER_RANKS = 4096
"""Past this many ranks, all that was learnt counts half."""
_MAX_RANKS_AT_ONCE = 256
"""One submission counts for no more than this, so that a huge array does not wipe out the rest."""


class Kind(NamedTuple):
    """A kind is what one rank asks for."""

    gpu: GpuRequest
    models: tuple[str, ...] = ()
    millicpus: float = 0
    memory_bytes: float = 0


_EXPECTED = {
    Kind(GpuRequest(millionths=MILLION // 4)): 1 / 3,
    Kind(GpuRequest(millionths=MILLION // 2)): 1 / 3,
    Kind(GpuRequest()): 1 / 3,
    Kind(GpuRequest(cards=2)): 0.1,
    Kind(GpuRequest(cards=4)): 0.1,
    Kind(GpuRequest(cards=8)): 0.1,
}
"""These are counted as if seen, so that a new pool already keeps cards and nodes whole."""


class WorkloadMix:
    """The mix is a decaying count of recent GPU requests, which stands in for the jobs to come."""

    def __init__(self) -> None:
        self._seen: defaultdict[Kind, float] = defaultdict(float)
        self._total = self._news = 0.0
        self._kinds = _summary({})

    def learn(self, needs: ResourceRequest, tasks: int) -> None:
        if needs.gpu is None or not has_shape(needs.gpu):
            return
        ranks = min(tasks * needs.ranks, _MAX_RANKS_AT_ONCE)
        self._seen[Kind(needs.gpu, needs.models, needs.millicpus, needs.memory_bytes)] += ranks
        self._total += ranks
        self._news += ranks
        if self._total > DECAY_AFTER_RANKS:
            kept = {kind: count / 2 for kind, count in self._seen.items() if count > 0.25}
            self._seen, self._total = defaultdict(float, kept), sum(kept.values())

    def kinds(self) -> dict[Kind, float]:
        """Return the commonest kinds, each with its part of the whole.

        A new answer voids every score, so the same object is returned until enough has been learnt.
        """
        if self._news and self._news >= self._total * (0.2 if self._total < 128 else 0.5):
            self._kinds, self._news = _summary(self._seen), 0.0
        return self._kinds


def _summary(seen: dict[Kind, float]) -> dict[Kind, float]:
    counts = _EXPECTED | {kind: count + _EXPECTED.get(kind, 0) for kind, count in seen.items()}
    for ratio in (1.2, 2.0, 8.0):
        if len(counts) > MAX_KINDS:
            counts = _merged(counts, ratio)
    commonest = sorted(counts, key=counts.__getitem__, reverse=True)[:MAX_KINDS]
    total = sum(counts[kind] for kind in commonest)
    return {kind: counts[kind] / total for kind in commonest}


def _merged(counts: dict[Kind, float], ratio: float) -> dict[Kind, float]:
    """Replace kinds that differ only in CPUs and RAM, and by less than `ratio`, with their mean."""
    alike: defaultdict[tuple[object, ...], list[Kind]] = defaultdict(list)
    for kind in counts:
        steps = (int(math.log(1 + amount, ratio)) for amount in (kind.millicpus, kind.memory_bytes))
        alike[kind.gpu, kind.models, *steps].append(kind)
    merged = {}
    for kinds in alike.values():
        count = sum(counts[kind] for kind in kinds)
        millicpus = sum(kind.millicpus * counts[kind] for kind in kinds) / count
        memory_bytes = sum(kind.memory_bytes * counts[kind] for kind in kinds) / count
        merged[Kind(kinds[0].gpu, kinds[0].models, millicpus, memory_bytes)] = count
    return merged
