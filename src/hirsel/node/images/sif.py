"""This module finds the file system within a SIF file, for a node that has Podman but not Apptainer."""

from __future__ import annotations

import struct

from hirsel.model.errors import HirselError

_HEADER = struct.Struct("<32x9s47xqq")
"""These are the magic word, the number of descriptors, and where they begin."""
_DESCRIPTOR = struct.Struct("<i?12xq560x")
"""These are an object's type, whether the descriptor is in use, and where the object begins."""
_PARTITION = 0x4004
_MOST_DESCRIPTORS = 1024


def squashfs_offset(path: str) -> int:
    with open(path, "rb") as file:
        magic, count, start = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic == b"SIF_MAGIC" and 0 <= start < 2**40:
            file.seek(start)
            table = file.read(_DESCRIPTOR.size * max(0, min(count, _MOST_DESCRIPTORS)))
            whole = table[: len(table) - len(table) % _DESCRIPTOR.size]
            for kind, used, offset in _DESCRIPTOR.iter_unpack(whole):
                if used and kind == _PARTITION and 0 <= offset < 2**40:
                    file.seek(offset)
                    if file.read(4) == b"hsqs":
                        return int(offset)
    raise HirselError(f"{path} is not a SIF file with a plain SquashFS file system")
