"""This module builds a rank's whole shard in one buffer, so that the writer runs no Python per array."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import msgspec

from hirsel.checkpoint.format import shard
from hirsel.checkpoint.format.manifest import Entry, Record
from hirsel.checkpoint.saving.agreement import Agreement
from hirsel.checkpoint.saving.plan import Share, assign
from hirsel.checkpoint.state import arrays, tensors
from hirsel.checkpoint.state.capture import Capture, Slot
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.storage.memory import Buffer, copy_all
from hirsel.model.units import MIB

_FILLER_ENTRIES_BYTES = 256
_ALIGNMENT = 16


@dataclass(frozen=True)
class Staged:
    """This is a shard file in memory, with the offsets of its data and its record."""

    file: memoryview
    data: int
    record: int


class _Section:
    """A section holds pieces that lie end to end, from `start` bytes into the data."""

    def __init__(self, slots: list[Slot], shares: list[Share], start: int) -> None:
        self.slots, self.shares, self.start = slots, shares, start
        self.end = start + sum(share.size for share in shares)
        self.members = shard.entries(
            (slots[s.slot].name, slots[s.slot].dtype, s.box.shape, start + s.offset, s.size) for s in shares
        )
        self.moves = [(s.slot, start + s.offset, _skipped(slots[s.slot], s), s.size) for s in shares]


def _skipped(slot: Slot, share: Share) -> int:
    """Return how many bytes of the local array come before a share."""
    if slot.role != "whole" or not slot.shape:
        return 0
    return share.box.start[0] * (share.size // share.box.shape[0])


class Staging:
    """This owns the staging buffer and its layout, and reuses both from one save to the next."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._shared = self._own = _Section([], [], 0)
        self._own_entries = msgspec.Raw(b"{}")
        self._buffer: Buffer | None = None
        self._tried_pinning = False

    def stage(self, capture: Capture, agreement: Agreement) -> Staged:
        """Copy the state into the buffer. Once this returns, the program may change its arrays."""
        # Rank 0's copy of an array that differs is the shared one. The others keep theirs as their own.
        differing = agreement.differing if self._rank else []
        own_slots = capture.own.slots + [capture.shared.slots[index] for index in differing]
        own_locals = capture.own.locals + [capture.shared.locals[index] for index in differing]
        self._lay_out(capture.shared.slots, agreement.shares, own_slots)
        shared, own = self._shared, self._own

        fields = (capture.tree if agreement.own_tree else None, capture.values, capture.generators)
        record = msgspec.json.encode(Record(*fields, self._own_entries, capture.hidden))  # type: ignore[arg-type]
        data = shard.rounded(len(shared.members) + len(own.members) + _FILLER_ENTRIES_BYTES)
        size = shard.rounded(data + own.end + len(record))
        record = record.ljust(size - data - own.end)
        fillers = shard.entries(
            (name, "uint8", (length,), offset, length)
            for name, offset, length in (
                (shard.PADDING, shared.end, own.start - shared.end),
                (shard.RECORD, own.end, len(record)),
            )
            if length
        )
        buffer = self._reserve(size, len(record))
        buffer.view[:data] = shard.header([shared.members, own.members, fillers], data)
        buffer.view[data + shared.end : data + own.start] = bytes(own.start - shared.end)
        buffer.view[data + own.end : size] = record
        rest = [*_move(shared, capture.shared.locals, buffer, data), *_move(own, own_locals, buffer, data)]
        self._copy(rest, buffer)
        return Staged(buffer.view[:size], data, data + own.end)

    def _lay_out(self, slots: list[Slot], shares: list[Share], own_slots: list[Slot]) -> None:
        if shares is not self._shared.shares:
            self._shared = _Section(slots, shares, 0)
        start = shard.rounded(self._shared.end, _ALIGNMENT)
        if own_slots != self._own.slots or start != self._own.start:
            entries: dict[str, Entry]
            entries, (own_shares,) = assign(own_slots, [[]])
            for piece in (piece for entry in entries.values() for piece in entry.pieces):
                piece.rank, piece.offset = self._rank, start + piece.offset
            self._own = _Section(own_slots, own_shares, start)
            self._own_entries = msgspec.Raw(msgspec.json.encode(entries))

    def _reserve(self, size: int, record: int) -> Buffer:
        if self._buffer is None or not size <= self._buffer.size <= 2 * size + 4 * MIB:
            self.release()
            self._buffer = Buffer(shard.rounded(size + record + MIB))  # plain values tend to grow
        return self._buffer

    def _copy(self, pieces: list[tuple[Local, Share, int]], buffer: Buffer) -> None:
        """Copy the pieces that need their library: those on a card, and those that are not contiguous."""
        on_cards = [local.value for local, _, _ in pieces if local.library == "cuda"]
        if on_cards and not self._tried_pinning:
            self._tried_pinning = True
            if tensors.pin(buffer.address, buffer.size, card := on_cards[0].device):
                weakref.finalize(buffer, tensors.unpin, buffer.address, card).atexit = False
        tensors.synchronize(on_cards)  # another stream may still be writing them
        try:
            for local, share, offset in pieces:
                source, box = local.value, share.box
                if math.prod(source.shape) != box.volume:
                    source = source[box.start[0] : box.start[0] + box.shape[0]]
                target = arrays.over(buffer.view[offset : offset + share.size], local, box.shape)
                arrays.copy(target, source, wait=not getattr(source, "is_cuda", False))
        finally:
            tensors.synchronize(on_cards)

    def release(self) -> None:
        self._buffer, self._tried_pinning = None, False


def _move(section: _Section, held: list[Local], buffer: Buffer, data: int) -> list[tuple[Local, Share, int]]:
    """Copy what lies in host memory in one run, and return the rest."""
    base, moves, rest = buffer.address + data, [], []
    for (index, offset, skipped, size), share in zip(section.moves, section.shares, strict=True):
        if address := held[index].address:
            moves.append((base + offset, address + skipped, size))
        else:
            rest.append((held[index], share, data + offset))
    copy_all(moves, (buffer, held))
    return rest
