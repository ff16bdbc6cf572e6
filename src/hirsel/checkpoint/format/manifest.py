"""This module encodes the manifest and each rank's record, and validates all that it decodes."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from hirsel.checkpoint.errors import Damaged, NewerFormat
from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import Box, flaw_in_cover, whole_of
from hirsel.checkpoint.format.hidden import Hidden
from hirsel.checkpoint.format.names import MAX_STEP
from hirsel.checkpoint.format.shard import MAX_BLOCK, PAGE, checksum
from hirsel.model.text import printable, quoted
from hirsel.model.units import GIB, TIB

VERSION = 1
MAX_MANIFEST = GIB
MAX_BYTES = 1024 * TIB

Size = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
Library = Literal["numpy", "torch", "cuda"]
Role = Literal["whole", "boxes", "local"]
T = TypeVar("T")


class Piece(Struct, array_like=True, gc=False):
    """A piece is a box of an array, in row-major order, `offset` bytes into the data of a rank's shard."""

    rank: Size
    offset: Size
    box: Box


class Entry(Struct, gc=False):
    """An entry describes one saved array, and lists the pieces in which it is stored."""

    dtype: str
    shape: Annotated[tuple[Size, ...], Meta(max_length=64)]
    library: Library
    role: Role
    pieces: list[Piece]


class Shard(Struct):
    """This describes one rank's file: its sections, and a checksum for each of its blocks."""

    size: Size
    data: Size
    """This is the offset at which the header ends."""
    record: Size
    """This is the offset of the rank's record, which runs to the end of the file."""
    block: Annotated[int, Meta(ge=PAGE, le=MAX_BLOCK, multiple_of=PAGE)]
    checksums: list[str]


class Manifest(Struct):
    """A manifest describes a whole checkpoint. Renaming it into place commits the save."""

    step: Annotated[int, Meta(ge=0, le=MAX_STEP)]
    time: Annotated[float, Meta(ge=0, le=1e11)]
    job: str | None
    shards: Annotated[list[Shard], Meta(min_length=1)]
    tree: Any
    arrays: dict[str, Entry]
    differing: list[str]
    """These keys differed between ranks, although they were not marked as per rank."""
    alike: list[str]
    """These random generators were in the same state on every rank."""


class Record(Struct):
    """A record holds the values that belong to one rank alone."""

    tree: Any
    """This is the rank's whole tree, if it differs from the manifest's."""
    values: dict[str, Any]
    generators: dict[str, Any]
    arrays: dict[str, Entry]
    hidden: dict[str, Hidden] = {}
    """This is what objects keep outside their `state_dict()`, by their keys in the state."""


class _Envelope(Struct):
    """This is the envelope around a manifest, which gives its format version and its checksum."""

    format: Literal["hirsel-checkpoint"]
    version: Annotated[int, Meta(ge=1, le=2**31)]
    checksum: Any = None
    checkpoint: Raw = Raw(b"null")


def encode_manifest(**fields: Any) -> bytes:
    """Encode the fields of `Manifest`. The large ones may be `Raw`, encoded once for many saves."""
    body = msgspec.json.encode(Manifest(**fields))
    seal = checksum(body, VERSION)
    return msgspec.json.encode(_Envelope("hirsel-checkpoint", VERSION, seal, Raw(body))) + b"\n"


def unseal(data: bytes) -> bytes:
    """Check a manifest's version and checksum, and return its body."""
    outer = _decode(data, _Envelope, "the manifest")
    body = bytes(outer.checkpoint)
    intact = outer.checksum == checksum(body, VERSION)
    # The version seeds the checksum, so a flipped bit in it is damage and not a newer format.
    if outer.version != VERSION and not intact:
        raise NewerFormat(
            f"the checkpoint has format version {outer.version}, which is newer than this Hirsel's "
            f"{VERSION}; upgrade Hirsel"
        )
    if outer.version != VERSION:
        raise Damaged(f"the manifest claims the newer format version {outer.version}, against its checksum")
    if not intact:
        raise Damaged("the manifest fails its checksum")
    return body


def decode_manifest(body: bytes) -> Manifest:
    manifest = _decode(body, Manifest, "the manifest")
    for rank, shard in enumerate(manifest.shards):
        if not shard.data <= shard.record < shard.size:
            raise Damaged(f"the manifest places the parts of rank {rank}'s shard outside it")
        if len(shard.checksums) != -(-shard.size // shard.block):
            raise Damaged(
                f"the manifest claims {shard.size:,} bytes for rank {rank}, without their checksums"
            )
    _check_arrays(manifest.arrays, manifest.shards, "the manifest")
    return manifest


def decode_record(data: bytes, manifest: Manifest, rank: int) -> Record:
    record = _decode(data, Record, f"rank {rank}'s record")
    _check_arrays(record.arrays, manifest.shards, f"rank {rank}'s record")
    return record


def _decode(data: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Damaged(f"{what} is malformed: {printable(str(error)[:200])}") from None


def _check_arrays(arrays: dict[str, Entry], shards: list[Shard], what: str) -> None:
    capacity = [shard.record - shard.data for shard in shards]
    left = list(capacity)  # pieces that shared bytes could claim any amount of memory
    for name, entry in arrays.items():
        try:
            size = dtypes.itemsize(entry.dtype)
        except ValueError:
            raise Damaged(f"{what} gives {quoted(name)} the unknown type {quoted(entry.dtype)}") from None
        if math.prod(filter(None, entry.shape)) * size > MAX_BYTES:
            raise Damaged(f"{what} claims an absurd size for {quoted(name)}; the limit is 1 PiB")
        if len(entry.pieces) != 1 or entry.pieces[0].box != whole_of(entry.shape):
            flaw = flaw_in_cover(entry.shape, tuple(piece.box for piece in entry.pieces))
            if flaw:
                raise Damaged(f"in {what}, the pieces of {quoted(name)} {flaw}")
        for piece in entry.pieces:
            length, rank = piece.box.volume * size, piece.rank
            if rank >= len(capacity) or piece.offset + length > capacity[rank] or length > left[rank]:
                raise Damaged(f"{what} claims more bytes for {quoted(name)} than its shard holds")
            left[rank] -= length
