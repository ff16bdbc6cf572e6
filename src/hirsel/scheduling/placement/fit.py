"""Chooses the nodes for a job's ranks: all of them or none, on as few nodes as possible."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from hirsel.model.jobs.spec import Needs
from hirsel.model.records import Place
from hirsel.scheduling.resources.capacity import Room


def place(needs: Needs, rooms: Sequence[Room]) -> list[Place] | None:
    """A place for each rank, in rank order, or `None` if the job does not fit."""
    if needs.each_node:
        each = [_on_any_device(needs, [room]) for room in rooms]
        return [places[0] for places in each if places] if each and all(each) else None
    return _on_any_device(needs, rooms)


@lru_cache(maxsize=4096)
def without_gpu(needs: Needs) -> Needs:
    return replace(needs, gpu=None, gpu_optional=False)


@lru_cache(maxsize=4096)
def only_gpu(needs: Needs) -> Needs:
    return replace(needs, millicpus=0, memory_bytes=0)


def _on_any_device(needs: Needs, rooms: Sequence[Room]) -> list[Place] | None:
    # Ranks that talk to each other must agree on their backend, so they fall back together.
    places = _widest(needs, rooms)
    if places is None and needs.gpu and needs.gpu_optional:
        return _widest(without_gpu(needs), rooms)
    return places


def _widest(needs: Needs, rooms: Sequence[Room]) -> list[Place] | None:
    if needs.most_ranks is None:
        return _spread(needs, rooms)

    def with_ranks(count: int) -> list[Place] | None:
        return _spread(replace(needs, ranks=count, most_ranks=None), rooms)

    counts = range(needs.ranks, needs.most_ranks + 1)
    fitting = bisect_left(counts, True, key=lambda count: with_ranks(count) is None)
    return with_ranks(counts[fitting - 1]) if fitting else None


def _spread(needs: Needs, rooms: Sequence[Room]) -> list[Place] | None:
    rooms = [room for room in rooms if room.capacity(needs)]
    if len(rooms) > 1:
        rooms.sort(key=lambda room: room.tightness(needs))
    counts = _counts(needs, rooms)
    if counts is None:
        return None
    places = []
    for ranks in counts:
        room = next((room for room in rooms if room.capacity(needs) >= ranks), None)
        if room is None:
            return None
        rooms = [other for other in rooms if other is not room]
        places += room.places(needs, ranks)
    return places


def _counts(needs: Needs, rooms: list[Room]) -> list[int] | None:
    """How many ranks go on each node, largest first."""
    if needs.nodes:
        return _even(needs.ranks, needs.nodes)
    counts: list[int] = []
    left = needs.ranks
    for capacity in sorted((room.capacity(needs) for room in rooms), reverse=True):
        counts.append(min(capacity, left))
        left -= counts[-1]
        if not left:
            # Some frameworks insist on the same number of ranks on every node.
            even = _even(needs.ranks, len(counts))
            return even if capacity >= even[0] else counts
    return None


def _even(ranks: int, nodes: int) -> list[int]:
    each, extra = divmod(ranks, nodes)
    return [each + 1] * extra + [each] * (nodes - extra)
