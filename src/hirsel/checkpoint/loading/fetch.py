"""This module reads a checkpoint from any good copy: on this disk, another rank's, or a further source.

Every rank calls each method, and all raise `Damaged` if any needs something of which no good copy exists.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from hirsel.checkpoint.errors import Damaged, cause
from hirsel.checkpoint.format.manifest import (
    MAX_MANIFEST,
    Manifest,
    Record,
    decode_manifest,
    decode_record,
    unseal,
)
from hirsel.checkpoint.format.names import MANIFEST, shard_name
from hirsel.checkpoint.format.shard import MAX_BLOCK, checksum
from hirsel.checkpoint.loading.reads import Block, Reads
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage.catalog import Found, Place, where
from hirsel.checkpoint.storage.memory import Buffer, in_threads
from hirsel.checkpoint.storage.sources import NOT_A_FILE, Source
from hirsel.model.units import format_size

Copy = tuple[int, str]
"""A copy of a shard is known by its place's index and its file's name."""


def read_manifest(source: Source, generation: str, size: int) -> bytes:
    """Return a manifest's body, with the checksum verified."""
    if size == NOT_A_FILE:
        raise Damaged("the manifest is a link, or cannot be opened")
    if size > MAX_MANIFEST:
        raise Damaged(f"the manifest has an absurd size, {format_size(size)}; the limit is 1 GiB")
    data = Buffer(size).view
    try:
        source.read(f"{generation}/{MANIFEST}", 0, data[:1])
        if bytes(data[:1]) != b"{":  # before a gibibyte of it is read
            raise Damaged("the manifest is empty, or is not JSON")
        source.read(f"{generation}/{MANIFEST}", 0, data)
    except OSError as error:
        raise Damaged(f"the manifest cannot be read: {cause(error)}") from None
    return unseal(bytes(data))


def flaw_in_size(size: int, expected: int) -> str | None:
    if size == NOT_A_FILE:
        return "is a link, or is not a file"
    if size != expected:
        return f"is {'cut short' if size < expected else 'too long'}: it has {size:,} bytes of {expected:,}"
    return None


class Fetcher:
    """A fetcher reads and verifies one checkpoint, and falls back on another copy for each bad block."""

    def __init__(
        self, channel: Channel, places: list[Place], sources: Sequence[Source], found: Found
    ) -> None:
        self._channel, self._places, self._sources, self._found = channel, places, sources, found
        self._name, self._shards = found.generation.name, found.shards()
        self._flaws: dict[int, dict[Copy, str]] = defaultdict(dict)
        self.repaired: list[str] = []
        self.bytes_read = 0
        self.manifest = self._fetch_manifest()

    def _fetch_manifest(self) -> Manifest:
        channel, bodies, flaws = self._channel, list[bytes](), list[str]()

        def read(index: int) -> None:
            try:
                source, size = self._sources[self._places[index].source], self._found.files[index][MANIFEST]
                bodies.append(read_manifest(source, self._name, size))
            except Damaged as error:
                flaws.append(f"{error}{where(self._places, index)}")

        with channel.together("reading a manifest"):
            for index, files in self._found.files.items():
                if MANIFEST in files and not bodies and channel.rank == min(self._places[index].ranks or [0]):
                    in_threads(
                        read, [index], self._channel.stall_limit, f"reading the manifest of {self._name}"
                    )
        if not (received := channel.first("sharing a manifest", bodies[0] if bodies else None)):
            received = channel.first("sharing a manifest's flaws", "; ".join(flaws).encode() or None)
            raise Damaged(received[1].decode() if received else "the manifest is missing")
        self.repaired += flaws
        with channel.together("checking a manifest"):
            return decode_manifest(received[1])

    def records(self, ranks: Iterable[int]) -> dict[int, Record]:
        reads = Reads(self.manifest)
        parts = [reads.want_record(rank) for rank in ranks]
        self.fill(reads)
        with self._channel.together("checking the ranks' records"):
            return {p.rank: decode_record(bytes(reads.bytes_of(p)), self.manifest, p.rank) for p in parts}

    def fill(self, reads: Reads) -> None:
        """Read every wanted block. Each round tries those that failed from the next copy of their shard."""
        channel = self._channel
        with channel.together("looking for the shards"):
            copies = {rank: self._copies(rank) for rank in reads.ranks}  # before any size is believed
            wanted = reads.allocate()
        for turn in itertools.count():
            failed: list[Block] = []
            asks: defaultdict[int, list[tuple[Block, Copy]]] = defaultdict(list)
            with channel.together("reading the shards"):
                for block in wanted:
                    if turn == len(copies[block.rank]):
                        raise Damaged("; ".join(self._flaws[block.rank].values()))
                    asks[self._server(copies[block.rank][turn][0])].append((block, copies[block.rank][turn]))
                failed += self._read(asks.pop(channel.rank, []))
            if channel.vote("passing shards between ranks", bool(asks))[0]:
                failed += self._exchange(asks)
            self.bytes_read += sum(len(block.into) for block in wanted)
            if not channel.vote("verifying the shards", bool(wanted := failed))[0]:
                break
        self.repaired += [flaw for rank in copies for flaw in self._flaws[rank].values()]

    def _copies(self, rank: int) -> list[Copy]:
        """Return the copies of the right size: this disk's, then other ranks', then further sources'."""
        copies = []
        for place, name, size in self._shards.get(rank, ()):
            if flaw := flaw_in_size(size, self.manifest.shards[rank].size):
                self._record_flaw(rank, (place, name), flaw)
            else:
                copies.append((place, name))
        if not copies:
            raise Damaged("; ".join(self._flaws[rank].values()) or f"{shard_name(rank)} is missing")
        seen_by = {place: self._places[place].ranks for place, _ in copies}
        return sorted(copies, key=lambda c: (self._channel.rank not in seen_by[c[0]], not seen_by[c[0]]))

    def _record_flaw(self, rank: int, copy: Copy, flaw: str) -> None:
        self._flaws[rank].setdefault(copy, f"{copy[1]}{where(self._places, copy[0])} {flaw}")

    def _server(self, place: int) -> int:
        ranks, rank = self._places[place].ranks, self._channel.rank
        return ranks[rank % len(ranks)] if ranks and rank not in ranks else rank

    def _is_sound(self, block: Block, copy: Copy) -> bool:
        if not (sound := checksum(block.into) == block.checksum):
            self._record_flaw(block.rank, copy, f"fails its checksum in the block at byte {block.offset:,}")
        return sound

    def _read(self, blocks: list[tuple[Block, Copy]]) -> list[Block]:
        failed = []

        def read(pair: tuple[Block, Copy]) -> None:
            block, (place, name) = pair
            try:
                self._sources[self._places[place].source].read(
                    f"{self._name}/{name}", block.offset, block.into
                )
                if self._is_sound(*pair):
                    return
            except OSError as error:
                self._record_flaw(block.rank, pair[1], f"cannot be read: {cause(error)}")
            failed.append(block)

        in_threads(
            read, blocks, self._channel.stall_limit, f"rank {self._channel.rank}'s reading of {self._name}"
        )
        return failed

    def _exchange(self, asks: dict[int, list[tuple[Block, Copy]]]) -> list[Block]:
        """At each distance in turn, ask the rank ahead while serving the rank behind."""
        channel, scratch, failed = self._channel, Buffer(MAX_BLOCK), []
        for distance in range(1, channel.size):
            server = (channel.rank + distance) % channel.size
            client = (channel.rank - distance) % channel.size
            ours = asks.get(server, [])
            request = msgspec.json.encode([(copy[1], block.offset, len(block.into)) for block, copy in ours])
            theirs = msgspec.json.decode(
                channel.swap(request, server, client), type=list[tuple[str, int, int]]
            )
            for ask, order in itertools.zip_longest(ours, theirs):
                if order:
                    name, offset, size = order
                    with contextlib.suppress(OSError):  # whatever is sent then fails the client's checksum
                        self._sources[0].read(f"{self._name}/{name}", offset, scratch.view[:size])
                channel.transfer(
                    [(client, scratch.view[: order[2]])] if order else [],
                    [(server, ask[0].into)] if ask else [],
                )
                if ask and not self._is_sound(*ask):
                    failed.append(ask[0])
        return failed
