"""This module keeps the images that Podman's own store does not. An entry is whole, or is not there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import time
from collections.abc import Callable, Collection, Iterator

KEPT_FOR = 30 * 86_400.0
"""An image that no job has used for this long is deleted when another is fetched."""
_LOCK, _PARTIAL = ".lock", ".partial"


class Cache:
    """Each entry has a lock file, whose time says when a job last asked for the entry."""

    def __init__(self, folder: str, pause: Callable[[], None]) -> None:
        """`pause` is called while another process makes the same entry. It may raise, to give up."""
        self._folder, self._pause = folder, pause

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def has(self, name: str) -> bool:
        if found := os.path.exists(self.path(name)):
            with contextlib.suppress(OSError):
                os.utime(self.path(name) + _LOCK)
        return found

    @contextlib.contextmanager
    def making(self, name: str) -> Iterator[str]:
        """Hold the entry's lock, and give an empty folder that is deleted afterwards."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with open(self.path(name) + _LOCK, "w") as lock:
            while not _try_lock(lock.fileno()):
                self._pause()
            _delete(partial := self.path(name) + _PARTIAL)
            try:
                os.mkdir(partial)
                yield partial
            finally:
                _delete(partial)

    def prune(self, in_use: Collection[str]) -> None:
        """Delete the images that have not been used for long, and whatever a killed helper left."""
        for name in os.listdir(self._folder):
            entry = self.path(name.removesuffix(_LOCK))
            if name.endswith(_LOCK) and entry not in in_use:
                with contextlib.suppress(OSError), open(entry + _LOCK, "a") as lock:
                    if _try_lock(lock.fileno()):
                        if os.path.exists(entry) and time.time() - os.stat(lock.name).st_mtime > KEPT_FOR:
                            os.rename(entry, entry + _PARTIAL)
                        _delete(entry + _PARTIAL)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _delete(path: str) -> None:
    if os.path.lexists(path):  # an image may hold folders that even their owner cannot write
        script = 'chmod -R u+rwX "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, path], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
