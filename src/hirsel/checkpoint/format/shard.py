"""This module builds a shard's safetensors header, and divides a shard into checksummed blocks."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
import xxhash

from hirsel.checkpoint.format import dtypes
from hirsel.model.units import KIB, MIB

PAGE = 4 * KIB
"""Headers and whole shards are multiples of this, so that they can be written past the page cache."""
MAX_BLOCK = 16 * MIB
RECORD, PADDING = "__rank__", "__padding__"
RESERVED = (RECORD, PADDING, "__metadata__")


def rounded(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


def block_size(file_size: int) -> int:
    """Aim at 64 blocks a file: few enough to spare the GIL, small enough to read only what is needed."""
    return min(max(1 << (file_size // 96).bit_length(), 64 * KIB), MAX_BLOCK)


def checksum(data: bytes | memoryview, seed: int = 0) -> str:
    digest = xxhash.xxh3_64(seed=seed)
    digest.update(data)  # in every release of xxhash, this form lets go of the GIL
    return digest.hexdigest()


def as_vote(checksum: str) -> int:
    """Return 60 bits of a checksum, so that both it and its negative fit in a vote's 64-bit integers."""
    return int(checksum[:15], 16)


def entries(tensors: Iterable[tuple[str, str, tuple[int, ...], int, int]]) -> bytes:
    """Encode the members of a header, for tensors given as name, type, shape, offset and size."""
    members = {}
    for name, dtype, shape, offset, size in tensors:
        code, stored_shape = dtypes.in_safetensors(dtype, shape)
        members[name] = {"dtype": code, "shape": stored_shape, "data_offsets": (offset, offset + size)}
    return msgspec.json.encode(members)[1:-1]


def header(members: Iterable[bytes], size: int | None = None) -> bytes:
    """Return all that precedes the data, padded with spaces to `size`, or else to the next page."""
    text = b"{" + b",".join(filter(None, members)) + b"}"
    length = (size or rounded(len(text) + 8)) - 8
    return length.to_bytes(8, "little") + text.ljust(length)
