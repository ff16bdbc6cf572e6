"""A claim marks a TCP port as a job's, from before its server listens there until the job has ended.

It is an abstract Unix socket, so every user and every pool on the machine sees it until its holder ends.
"""

from __future__ import annotations

import errno
import socket


def claim(port: int) -> socket.socket | None:
    """Return the claim, which lasts until it is closed, or `None` if another process has it."""
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0hirsel-port-{port}")
    except OSError as error:
        mark.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return mark
