"""This module decides which rank writes which piece of each shared array, and where.

Every byte is written once. It does no I/O.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import msgspec

from hirsel.checkpoint.errors import Unstorable
from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import Box, flaw_in_cover, whole_of
from hirsel.checkpoint.format.manifest import Entry, Piece
from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.state.capture import Slot
from hirsel.model.units import MIB

_SMALLEST_SPLIT = MIB


class Share(msgspec.Struct, array_like=True, gc=False):
    """A share is one piece that a rank is to write."""

    slot: int
    offset: int
    size: int
    box: Box


def disagreement(ours: Sequence[Slot], first: Sequence[Slot]) -> str | None:
    """Say how a rank's shared arrays differ from rank 0's, if they do."""
    for mine, theirs in itertools.zip_longest(ours, first):
        if mine is None or theirs is None or mine.name != theirs.name:
            names = {slot.name for slot in ours} ^ {slot.name for slot in first}
            if names:
                return f"not every rank has {shown(min(names))}; put what only some ranks have in PerRank"
            return f"the ranks list their keys in different orders, from {shown((mine or theirs).name)} on"
        if (mine.dtype, mine.shape, mine.role) != (theirs.dtype, theirs.shape, theirs.role):
            return (
                f"{shown(mine.name)} is {_form(mine)}, but on rank 0 it is {_form(theirs)}; "
                "an array that differs between ranks belongs in Sharded or PerRank"
            )
    return None


def _form(slot: Slot) -> str:
    return f"{'a shard of ' * (slot.role == 'boxes')}{slot.dtype} {slot.shape}"


def assign(
    slots: Sequence[Slot], boxes: Sequence[Sequence[Box | None]], differing: Collection[int] = ()
) -> tuple[dict[str, Entry], list[list[Share]]]:
    """Return the manifest's arrays and each rank's shares, given each rank's box of each slot.

    Rank 0 writes all of a slot that differs between ranks, so that no array is a mixture.
    """
    ranks = len(boxes)
    entries = {slot.name: Entry(slot.dtype, slot.shape, slot.library, slot.role, []) for slot in slots}
    shares: list[list[Share]] = [[] for _ in range(ranks)]
    written, passed = [0] * ranks, 0
    split = (slot for index, slot in enumerate(slots) if slot.role != "boxes" and index not in differing)
    quota = sum(dtypes.bytes_in(slot.dtype, slot.shape) for slot in split) // ranks + 1
    # The widest elements first, so that every piece is aligned with no gap before it.
    for index, slot in sorted(enumerate(slots), key=lambda pair: -dtypes.alignment(pair[1].dtype)):
        if slot.role == "boxes":
            pieces = _holders(slot, [each[index] for each in boxes], written)
        elif index in differing or ranks == 1:
            pieces = [(0, whole_of(slot.shape))]
        else:
            pieces = list(_rows(slot, passed, quota))
            passed += dtypes.bytes_in(slot.dtype, slot.shape)
        for rank, box in pieces:
            if size := box.volume * dtypes.itemsize(slot.dtype):
                entries[slot.name].pieces.append(Piece(rank, written[rank], box))
                shares[rank].append(Share(index, written[rank], size, box))
                written[rank] += size
    return entries, shares


def _holders(slot: Slot, boxes: list[Box | None], written: list[int]) -> list[tuple[int, Box]]:
    """Choose a writer for each box.

    Ranks with the very same box are replicas, and the least busy writes it.
    """
    holders: dict[Box, int] = {}
    for rank, box in enumerate(boxes):
        if box and box.volume and (box not in holders or written[rank] < written[holders[box]]):
            holders[box] = rank
    if flaw := flaw_in_cover(slot.shape, tuple(holders)):
        raise Unstorable(f"cannot save {shown(slot.name)}: the ranks' shards {flaw}")
    return [(rank, box) for box, rank in holders.items()]


def _rows(slot: Slot, passed: int, quota: int) -> Iterator[tuple[int, Box]]:
    """Split a replicated array.

    Such arrays lie end to end, and each rank takes `quota` bytes of them, to the nearest row.
    """
    size = dtypes.bytes_in(slot.dtype, slot.shape)
    if size < _SMALLEST_SPLIT or not slot.shape:
        yield (passed + size // 2) // quota, whole_of(slot.shape)
        return
    rows, rest = slot.shape[0], slot.shape[1:]
    row, first = size // rows, 0
    while first < rows:
        rank = (passed + first * row) // quota
        end = min(-((passed - (rank + 1) * quota) // row), rows)
        yield rank, Box((first, *(0 for _ in rest)), (end - first, *rest))
        first = end
