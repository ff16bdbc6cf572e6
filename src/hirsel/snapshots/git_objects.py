"""This module reads one object of a git repository, be it loose or in a pack."""

from __future__ import annotations

import bisect
import contextlib
import glob
import mmap
import os
import struct
import zlib

_NAMES_AT = 8 + 256 * 4
_OFFSET_DELTA, _NAMED_DELTA = 6, 7


def read_object(objects: bytes, name: bytes, borrowed: bool = False) -> bytes:
    """Return the content of the object with this binary id, or raise `LookupError`."""
    text = name.hex().encode()
    with (
        contextlib.suppress(FileNotFoundError),
        open(os.path.join(objects, text[:2], text[2:]), "rb") as file,
    ):
        return zlib.decompress(file.read()).partition(b"\0")[2]
    for path in glob.glob(os.path.join(glob.escape(objects), b"pack", b"*.idx")):
        with _mapped(path) as index:
            offset = _offset_of(index, name)
        if offset is not None:
            with _mapped(path[:-3] + b"pack") as pack:
                return _unpack(pack, offset, objects, len(name))
    with contextlib.suppress(FileNotFoundError), open(objects + b"/info/alternates", "rb") as file:
        for other in () if borrowed else file.read().splitlines():
            with contextlib.suppress(LookupError):
                return read_object(os.path.join(objects, other), name, borrowed=True)
    raise LookupError(text)


def offset_number(data: bytes | mmap.mmap, at: int) -> tuple[int, int]:
    """Read a number in git's offset encoding, and return it with the place after it."""
    value = data[at] & 127
    while data[at] & 128:
        at += 1
        value = (value + 1) << 7 | data[at] & 127
    return value, at + 1


def _mapped(path: bytes) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _offset_of(index: mmap.mmap, name: bytes) -> int | None:
    (count,), width = struct.unpack_from(">I", index, _NAMES_AT - 4), len(name)

    def name_at(number: int) -> bytes:
        return index[_NAMES_AT + number * width : _NAMES_AT + (number + 1) * width]

    if (number := bisect.bisect_left(range(count), name, key=name_at)) == count or name_at(number) != name:
        return None
    offsets = _NAMES_AT + count * (width + 4)
    (offset,) = struct.unpack_from(">I", index, offsets + number * 4)
    if offset >= 2**31:
        (offset,) = struct.unpack_from(">Q", index, offsets + count * 4 + (offset - 2**31) * 8)
    return int(offset)


def _unpack(pack: mmap.mmap, offset: int, objects: bytes, width: int) -> bytes:
    kind, at, base = pack[offset] >> 4 & 7, offset_number(pack, offset)[1], None
    if kind == _OFFSET_DELTA:
        back, at = offset_number(pack, at)
        base = _unpack(pack, offset - back, objects, width)
    elif kind == _NAMED_DELTA:
        base, at = read_object(objects, pack[at : at + width]), at + width
    stream, data = zlib.decompressobj(), b""
    while not stream.eof and at < len(pack):
        data, at = data + stream.decompress(pack[at : at + 4096]), at + 4096
    return data if base is None else _patched(base, data)


def _patched(base: bytes, delta: bytes) -> bytes:
    at, parts = offset_number(delta, offset_number(delta, 0)[1])[1], []  # it begins with two sizes
    while at < len(delta):
        code, at = delta[at], at + 1
        if code < 128:
            parts.append(delta[at : at + code])
            at += code
            continue
        fields = 0
        for byte in range(7):
            if code >> byte & 1:
                fields, at = fields | delta[at] << 8 * byte, at + 1
        start = fields & 0xFFFFFFFF
        parts.append(base[start : start + (fields >> 32 or 0x10000)])
    return b"".join(parts)
