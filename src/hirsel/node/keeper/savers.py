"""This module decides which of a rank's processes get SIGTERM first, so that a last save can finish.

A process with an open `Checkpointer` is a saver. It says so by locking the byte at its own pid in a file of
the keeper's. Its data loaders, a `tee` or a launcher would take it down with them, so they get SIGTERM later.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from hirsel.home.files import lock_holder
from hirsel.node.keeper import processes
from hirsel.node.keeper.reading import read_start

_POLL_INTERVAL = 0.05
_EXIT_TIMEOUT = 3.0
"""A saver that has saved gets this many seconds to exit, and may be waiting for a helper to end."""
_SHELLS = {b"sh", b"ash", b"bash", b"busybox", b"csh", b"dash", b"fish", b"ksh", b"ksh93", b"tcsh", b"zsh"}


@dataclass(slots=True)
class SaveInProgress:
    """This is the state of a rank whose savers have had SIGTERM, and whose helpers have not."""

    savers: set[int]
    signalled: set[int]
    helpers: set[int]
    seen_saving_at: float
    look_at: float
    container_lock: str | None = None

    def still_to_signal(self, family: set[int]) -> set[int]:
        """Return the helpers, and whatever they have started since.

        What the others have started since, such as a shell trap's copy of the checkpoint, is their answer
        to SIGTERM, and has the rest of the grace time.
        """
        later = family - self.signalled - self.helpers
        spawned = {pid for pid in later if _nearest_ancestor(pid, later) in self.helpers}
        return family & self.helpers | spawned


class Savers:
    """This class finds the savers among a rank's processes, and follows them until they have saved."""

    def __init__(self, lock_path: str) -> None:
        self._lock_path = lock_path

    def find(self, family: set[int], now: float, container_lock: str | None = None) -> SaveInProgress | None:
        """Return `None` if there is no saver, and so every process is to be signalled at once."""
        if not (savers := {pid for pid in family if self._is_saving(pid, container_lock)}):
            return None
        if container_lock:  # a container ends with its first process, so a shell is spared too
            return SaveInProgress(savers, savers, family - savers, now, now + _POLL_INTERVAL, container_lock)
        # A shell that ran a saver would otherwise go on to its next command as soon as the saver exits.
        # A step's tasks are the keeper's children, so their shell is found through its `srun`.
        shells = {
            ancestor
            for saver in savers | set(filter(_is_srun, family))
            for ancestor in _ancestors(saver, family)
            if processes.name_of(ancestor) in _SHELLS
        }
        return SaveInProgress(savers, savers | shells, family - savers - shells, now, now + _POLL_INTERVAL)

    def is_over(self, save: SaveInProgress, now: float) -> bool:
        save.look_at = now + _POLL_INTERVAL
        save.savers = {pid for pid in save.savers if (found := processes.process(pid)) and not found.dead}
        if any(self._is_saving(pid, save.container_lock) for pid in save.savers):
            save.seen_saving_at = now
        return not save.savers or now - save.seen_saving_at > _EXIT_TIMEOUT

    def _is_saving(self, pid: int, container_lock: str | None) -> bool:
        with contextlib.suppress(OSError):  # the file system has no locks
            if container_lock:
                return lock_holder(container_lock, processes.own_pid(pid)) == pid
            return lock_holder(self._lock_path, pid) == pid
        return False


def _is_srun(pid: int) -> bool:
    return b"\0hirsel.slurm_commands\0srun\0" in read_start(f"/proc/{pid}/cmdline", 8192)


def _nearest_ancestor(pid: int, skipped: set[int]) -> int:
    while pid in skipped and (found := processes.process(pid)):
        pid = found.parent
    return pid


def _ancestors(pid: int, family: set[int]) -> set[int]:
    ancestors: set[int] = set()
    while (found := processes.process(pid)) and (pid := found.parent) in family - ancestors:
        ancestors.add(pid)
    return ancestors
