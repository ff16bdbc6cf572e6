"""This module opens the socket at which every user of a machine finds a shared pool."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from hirsel.client.endpoints import SocketEndpoint
from hirsel.home.files import remove_file, write_file
from hirsel.home.layout import SHARED_HOME, SHARED_SOCKET, Home
from hirsel.model.errors import BadRequest, Conflict, Unavailable
from hirsel.transport.unix_sockets import PeerSocket


def settle_sharing(home: Home, wanted: bool | None) -> bool:
    """Return whether the pool is shared. Once it has been, it stays so until told otherwise."""
    if wanted and os.geteuid() != 0:
        raise BadRequest("a shared pool runs each job as its submitter, so it must be started by root")
    if wanted:
        _check_unclaimed()
        write_file(home.shared_mark, b"")
    elif wanted is not None:
        stop_sharing(home)
    return os.path.exists(home.shared_mark)


def stop_sharing(home: Home) -> None:
    remove_file(home.shared_mark)
    if os.path.realpath(SHARED_HOME) == os.path.realpath(home.path):
        remove_file(SHARED_SOCKET)
        remove_file(SHARED_HOME)


def open_shared_socket(home: Home, serve: Callable[[socket.socket, int], None]) -> PeerSocket:
    """Open the socket. It outlives the pool, so that users are told, and start no pools of their own."""
    _check_unclaimed()
    os.makedirs(folder := os.path.dirname(SHARED_SOCKET), exist_ok=True)
    os.chmod(folder, 0o755)
    remove_file(SHARED_HOME)
    os.symlink(home.path, SHARED_HOME)
    return PeerSocket(SHARED_SOCKET, 0o666, serve)


def _check_unclaimed() -> None:
    with contextlib.suppress(Unavailable):
        SocketEndpoint(SHARED_SOCKET).open().close()
        raise Conflict(
            f"this machine is in another shared pool, whose home is {os.path.realpath(SHARED_HOME)}"
        )
