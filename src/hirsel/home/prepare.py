"""This module makes a home's folders, and gives the node its permanent id."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat

from hirsel.home.disks import is_networked
from hirsel.home.files import remove_file, write_file
from hirsel.home.layout import KEEPER_SOCKET, Home
from hirsel.model.errors import HirselError

_LONGEST_SOCKET_PATH = 107


def make_folders(home: Home) -> None:
    try:
        for folder in (home.path, os.path.dirname(home.host), home.host, home.logs):
            os.makedirs(folder, 0o700, exist_ok=True)
        if os.stat(home.host).st_uid != os.geteuid() and not is_networked(home.host):
            raise HirselError(f"{home.path} belongs to another user; set HIRSEL_HOME to a folder of your own")
    except OSError as error:
        raise HirselError(
            f"cannot use {home.path} as the pool's home: {error.strerror}; set HIRSEL_HOME to another folder"
        ) from None


def make_socket_folder(home: Home) -> None:
    """Make the folder in the home where possible, as cleaners empty /tmp and logind empties /run/user."""
    if _is_private(os.path.dirname(home.socket(KEEPER_SOCKET))):
        return
    if os.path.islink(home.sockets):
        remove_file(home.sockets)
    shutil.rmtree(home.sockets, ignore_errors=True)
    if len(os.fsencode(home.socket(KEEPER_SOCKET))) <= _LONGEST_SOCKET_PATH and not is_networked(home.host):
        os.mkdir(home.sockets, 0o700)
    else:
        # Not TMPDIR, which may itself be long, or be shared between machines.
        folder = f"/tmp/hirsel-{os.geteuid()}-{os.urandom(6).hex()}"
        os.mkdir(folder, 0o700)
        os.symlink(folder, home.sockets)


def remove_socket_folder(home: Home) -> None:
    folder = os.path.dirname(home.socket(KEEPER_SOCKET))
    if _is_private(folder):
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(home.sockets)


def _is_private(folder: str) -> bool:
    try:
        found = os.lstat(folder)
    except OSError:
        return False
    short = len(os.fsencode(os.path.join(folder, KEEPER_SOCKET))) <= _LONGEST_SOCKET_PATH
    return short and stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o77


def node_id(home: Home) -> str:
    if not os.path.exists(home.node_id):
        write_file(home.node_id, os.urandom(6).hex().encode())
    with open(home.node_id) as file:
        return file.read().strip()
