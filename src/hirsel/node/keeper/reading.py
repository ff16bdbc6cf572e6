"""This module reads small files for the keeper, whose one thread must never wait on one."""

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
