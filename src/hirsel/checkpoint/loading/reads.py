"""This module finds which blocks of which shards a rank needs, and where each box then is in memory."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import Box, strides_of
from hirsel.checkpoint.format.manifest import Entry, Manifest
from hirsel.checkpoint.storage.memory import Buffer


class Block(msgspec.Struct):
    """This is one checksummed block of a shard, with the memory to read it into."""

    rank: int
    offset: int
    checksum: str
    into: memoryview


class Part(msgspec.Struct, gc=False):
    """A part is the overlap of a wanted box and a saved piece.

    It spans `size` bytes of a shard, from its first element to its last.
    """

    rank: int
    offset: int
    size: int
    box: Box
    strides: tuple[int, ...] | None
    """These count elements, and are `None` if the part is contiguous."""


class Reads:
    """This is one rank's read plan. Call `want`, then `allocate` and fill the blocks, and then `bytes_of`."""

    def __init__(self, manifest: Manifest) -> None:
        self._shards = manifest.shards
        self._spans: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        self._places: dict[tuple[int, int], int] = {}

    @property
    def ranks(self) -> list[int]:
        return sorted(self._spans)

    def want(self, entry: Entry, box: Box) -> list[Part]:
        itemsize, parts = dtypes.itemsize(entry.dtype), []
        for piece in entry.pieces:
            offset = self._shards[piece.rank].data + piece.offset
            if piece.box == box and box.volume:
                parts.append(Part(piece.rank, offset, box.volume * itemsize, box, None))
            elif meet := piece.box.meet(box):
                strides = strides_of(piece.box.shape)
                axes = list(zip(meet.start, piece.box.start, meet.shape, strides, strict=True))
                first = sum((start - origin) * stride for start, origin, _, stride in axes)
                span = 1 + sum((length - 1) * stride for _, _, length, stride in axes)
                gaps = strides if span != meet.volume else None
                parts.append(Part(piece.rank, offset + first * itemsize, span * itemsize, meet, gaps))
        return [self._note(part) for part in parts]

    def want_record(self, rank: int) -> Part:
        shard = self._shards[rank]
        return self._note(Part(rank, shard.record, shard.size - shard.record, Box((), ()), None))

    def _note(self, part: Part) -> Part:
        block = self._shards[part.rank].block
        self._spans[part.rank].add((part.offset // block, (part.offset + part.size - 1) // block + 1))
        return part

    def allocate(self) -> list[Block]:
        """Allocate the blocks. Neighbours in a shard are neighbours in memory, so a part is never split."""
        sizes, total = [], 0
        for rank in self.ranks:
            shard = self._shards[rank]
            for index in sorted({index for span in self._spans[rank] for index in range(*span)}):
                self._places[rank, index] = total
                sizes.append(min(shard.block, shard.size - index * shard.block))
                total += sizes[-1]
        self.buffer = Buffer(total)
        blocks = []
        for ((rank, index), place), size in zip(self._places.items(), sizes, strict=True):
            shard, into = self._shards[rank], self.buffer.view[place : place + size]
            blocks.append(Block(rank, index * shard.block, shard.checksums[index], into))
        return blocks

    def place_of(self, part: Part) -> int:
        index, within = divmod(part.offset, self._shards[part.rank].block)
        return self._places[part.rank, index] + within

    def bytes_of(self, part: Part) -> memoryview:
        place = self.place_of(part)
        return self.buffer.view[place : place + part.size]
