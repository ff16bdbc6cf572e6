"""This module reads small files for the keeper, whose loop must never block on a read."""

from __future__ import annotations

import contextlib
import os


def read_start(path: str | bytes, size: int) -> bytes:
    """Return up to `size` bytes, or none if the file cannot be read at once."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    return b""


def read_field(text: bytes, name: bytes) -> int | None:
    """Return the number after `name`, in one of the kernel's files that have a name on each line."""
    for separator in (b" ", b"\t"):
        if (at := (b"\n" + text).find(b"\n" + name + separator)) >= 0:
            return int(text[at + len(name) : at + len(name) + 40].split(None, 1)[0])
    return None
