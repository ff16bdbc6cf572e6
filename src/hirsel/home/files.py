"""This module handles a home's locks and small files, which are written atomically and are private."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
from typing import Any

from hirsel.model.errors import HirselError


def read_json(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            value = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise HirselError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise HirselError(f"{path} is damaged; restore it from a backup, or delete it")
    return value


def write_json(path: str, value: dict[str, Any]) -> None:
    write_file(path, json.dumps(value, indent=2).encode() + b"\n")


def write_file(path: str, data: bytes, lasting: bool = False) -> None:
    """Replace a file atomically. With `lasting`, a power cut cannot bring back its old contents."""
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        if lasting:
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        remove_file(partial)
        raise HirselError(f"cannot write {path}: {error.strerror}") from None


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # whoever shares the stream made it so
            select.select([], [descriptor], [])


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def try_lock(path: str) -> int | None:
    """Hold a lock until this process ends or closes the descriptor. Return `None` if another holds it.

    It is a POSIX record lock, the kind that NFS carries between hosts.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def lock_holder(path: str, byte: int | None = None) -> int | None:
    """Return the process on this host that locks the file, or one byte of it.

    Never call it in the holder: closing unlocks.
    """
    import struct

    layout = "hhqqi"
    try:
        with open(path, "rb") as file:
            question = struct.pack(layout + "4x", fcntl.F_WRLCK, 0, byte or 0, byte is not None, 0)
            answer = fcntl.fcntl(file, fcntl.F_GETLK, question)
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind, _, _, _, pid = struct.unpack_from(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
