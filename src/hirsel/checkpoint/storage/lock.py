"""This module allows one live run in a folder, and fences off a run that has been replaced.

A run holds a lock file, and has a gate: a folder of its own, from which it renames each manifest into
place. Taking over removes the old run's gate. Its next rename then fails, wherever it was paused, so
there is no moment between checking and committing.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import random
import re
import shutil
import socket
import time

import msgspec

from hirsel.checkpoint.errors import FolderInUse, Superseded, warn
from hirsel.checkpoint.format.names import MANIFEST, PRIVATE
from hirsel.checkpoint.storage.writing import NewFile
from hirsel.model.text import printable, quoted_path

_LOCK_TIMEOUT = 2.0
"""A run that has just been killed may hold its lock for a moment longer."""
_RUN_FILE = re.compile(r"([0-9a-f]{8})-[0-9]+\.(lock|gate|probe)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_held: set[int] = set()


def _forget_in_child() -> None:
    """A forked worker that outlives its rank must not keep the folder locked."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)


class Owner(msgspec.Struct, frozen=True):
    """An owner is the process and job attempt that holds a lock, as written in the lock file."""

    job: str | None
    attempt: int
    host: str
    pid: int

    @classmethod
    def here(cls) -> Owner:
        job, attempt = os.environ.get("HIRSEL_JOB_ID"), os.environ.get("HIRSEL_ATTEMPT", "")
        if job and (index := os.environ.get("HIRSEL_ARRAY_INDEX")):
            job += f".{index}"
        number = int(attempt) if re.fullmatch(r"[0-9]{1,18}", attempt) else 1
        return cls(printable(job) if job else None, number, printable(socket.gethostname()), os.getpid())

    def follows(self, other: Owner) -> bool:
        return self.job is not None and self.job == other.job and self.attempt > other.attempt

    def rival(self, holder: str | None) -> str | None:
        """Name a lock's holder, given what it wrote there, unless this owner may take over from it."""
        if holder is None:
            return None
        try:
            other = msgspec.json.decode(holder, type=Owner)
        except msgspec.MsgspecError:
            return "one that has not said who it is"
        return None if self.follows(other) else str(other)

    def __str__(self) -> str:
        job = f"attempt {self.attempt} of job {self.job}, " if self.job else ""
        return printable(f"{job}process {self.pid} on {self.host}")


class Lock:
    """This is a run's lock and gate on one disk. The disk's leader holds it."""

    def __init__(self, path: str, run: str, rank: int, owner: Owner) -> None:
        self._path, self._run, self._owner = path, run, owner
        self._private = os.path.join(path, PRIVATE)
        self._file, self._gate = (f"{self._private}/{run}-{rank}.{kind}" for kind in ("lock", "gate"))
        self._descriptor: int | None = None
        deadline = time.monotonic() + _LOCK_TIMEOUT
        try:
            while rival := self._claim():
                self.release()
                if time.monotonic() > deadline:
                    raise in_use(path, rival)
                time.sleep(random.SystemRandom().uniform(0.02, 0.2))  # jitter parts two that start together
        except BaseException:
            self.release()
            raise

    def _claim(self) -> str | None:
        """Publish this run's lock, then look for others: of two that race, at least one sees the other."""
        self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _held.add(self._descriptor)
        with contextlib.suppress(OSError):  # a run must be able to resume on a full disk
            os.write(self._descriptor, msgspec.json.encode(self._owner))
            os.fsync(self._descriptor)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            warn(f"{quoted_path(self._path)} has no file locks: a second run there would take over from this")
        others = [(path, kind) for path, run, kind in _run_files(self._private) if run != self._run]
        for path, kind in others:
            if kind == "lock" and (rival := self._owner.rival(_holder(path))):
                return rival
        for path, kind in others:
            if kind == "lock" or (kind == "probe" and _is_old(path)):  # a fresh probe may be in use
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            if kind != "probe":  # after the lock, in case the gate was made since the listing
                _remove_gate(path.removesuffix(kind) + "gate")
        if not os.path.exists(self._file):
            return "one that is starting at the same time"
        with contextlib.suppress(OSError):
            os.mkdir(self._gate)
        self._has_gate = os.path.isdir(self._gate)
        return None

    def check(self) -> None:
        """Raise `Superseded` if this run has lost the folder."""
        if not self._has_gate:  # the disk was too full for it
            os.mkdir(self._gate)
            self._has_gate = True
        if not (os.path.isdir(self._gate) and os.path.exists(self._file)):
            raise Superseded(
                f"this run no longer holds {quoted_path(self._path)}, and can commit nothing more: a later "
                "attempt has taken over, or the folder was removed"
            )

    def commit(self, manifest: bytes, generation: str) -> None:
        self.check()
        waiting = os.path.join(self._gate, f"{generation}.json")
        try:
            with NewFile(waiting, direct=False) as file:
                file.write(memoryview(manifest))
            os.rename(waiting, os.path.join(self._path, generation, MANIFEST))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(waiting)
            self.check()
            raise

    def release(self) -> None:
        if self._descriptor not in _held or self._descriptor is None:
            return
        with contextlib.suppress(OSError):
            _remove_gate(self._gate)
        _held.remove(self._descriptor)
        os.close(self._descriptor)
        self._descriptor = None
        with contextlib.suppress(OSError):
            os.unlink(self._file)


def in_use(path: str, rival: str) -> FolderInUse:
    return FolderInUse(f"another run is using {quoted_path(path)}: {rival}. End it, or use another folder")


def live_runs(path: str) -> list[str]:
    """Return what each run that holds the folder wrote in its lock."""
    try:
        files = _run_files(os.path.join(path, PRIVATE))
    except FileNotFoundError:
        return []
    return [said for file, _, kind in files if kind == "lock" and (said := _holder(file)) is not None]


def _run_files(private: str) -> list[tuple[str, str, str]]:
    """Return the path, the run and the kind of each file that a run has left in the folder."""
    matches = filter(None, map(_RUN_FILE.fullmatch, os.listdir(private)))
    return [(os.path.join(private, match[0]), match[1], match[2]) for match in matches]


def _holder(lock: str) -> str | None:
    """Return what a lock file says of its owner, or `None` if no live process holds it."""
    try:
        descriptor = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return os.read(descriptor, 4096).decode(errors="replace")
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    finally:
        os.close(descriptor)
    return None


def _remove_gate(path: str) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while os.path.lexists(path):  # its run may be putting a manifest in it at this moment
        shutil.rmtree(path, ignore_errors=time.monotonic() < deadline)


def _is_old(path: str) -> bool:
    try:
        return time.time() - os.lstat(path).st_mtime > 86400
    except FileNotFoundError:
        return False
