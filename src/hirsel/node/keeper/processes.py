"""This module finds every descendant of a rank, even one that called `setsid` and lost its parent.

The keeper is a subreaper, so every orphan becomes its child. A mark says which rank an orphan came from. It
is in the environment, and also in the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4 and which
survives `env -i` and programs that overwrite their environment.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from hirsel.node.keeper.reading import read_start

MARK_VARIABLE = b"HIRSEL_MARK"
NOBODYS_MARK = 1
"""What has this mark is no rank's, and no later keeper ends it."""
_RLIMIT_LOCKS = 10
_MOST_RECENT = 200


class Process(NamedTuple):
    """This is what /proc says of one process."""

    pid: int
    parent: int
    session: int
    birth: int
    """This is in clock ticks after boot.

    With the pid, it tells a process from a later one with the same number.
    """
    dead: bool


def process(pid: int) -> Process | None:
    fields = read_start(f"/proc/{pid}/stat", 1024).rpartition(b") ")[2].split(b" ", 21)
    if len(fields) < 20 or fields[3] == b"-1":  # one that is being reaped has no session, and no true parent
        return None
    dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), dead)


class StartTimes:
    """This class gives a new child's start time, from the clock where that is certain.

    Reading it from /proc would wait for the child's exec.
    """

    def __init__(self) -> None:
        self._tick = 10**9 // os.sysconf("SC_CLK_TCK")
        self._agrees: bool | None = None

    def now(self) -> int:
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // self._tick

    def of(self, pid: int, before: int) -> int:
        certain = self.now() == before
        if certain and self._agrees:
            return before
        birth = found.birth if (found := process(pid)) else 0
        if birth and (certain or self._agrees):  # a sandbox or a faked clock may count otherwise
            self._agrees = self._agrees is not False and before <= birth <= (
                before if certain else self.now()
            )
        return birth


def all_processes() -> list[Process]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [found for pid in pids if (found := process(pid))]


@functools.cache
def _loadavg() -> int:
    return os.open("/proc/loadavg", os.O_RDONLY)


def newest_pid() -> int:
    try:
        return int(os.pread(_loadavg(), 128, 0).rpartition(b" ")[2] or 0)
    except OSError:
        return 0


def pids_since(pid: int) -> range | None:
    """Return the pids given out after `pid`, if they are few. It is sound only for a very new process."""
    newest = newest_pid()
    return range(pid + 1, newest + 1) if 0 <= newest - pid <= _MOST_RECENT else None


@contextlib.contextmanager
def marked(mark: int) -> Iterator[None]:
    """Have whatever is started within inherit the mark."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    if before[1] == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (mark, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


@contextlib.contextmanager
def pinned(cores: Collection[int]) -> Iterator[None]:
    """Have whatever is started within run only on these cores, if there are any."""
    before = os.sched_getaffinity(0) if cores else set()
    if usable := before.intersection(cores):
        os.sched_setaffinity(0, usable)
    try:
        yield
    finally:
        if usable:
            os.sched_setaffinity(0, before)


def marks_of(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        yield resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    if (value := environment_of(pid).get(MARK_VARIABLE, b"")).isdigit() and len(value) < 20:
        yield int(value)


def own_pid(pid: int) -> int:
    """Return the pid by which a process knows itself, which differs in a container."""
    line = read_start(f"/proc/{pid}/status", 2**14).partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return int(line.split()[-1]) if line else pid


def name_of(pid: int) -> bytes:
    """Return the name of the file that the process runs, which for a script is its interpreter."""
    try:
        return os.path.basename(os.readlink(b"/proc/%d/exe" % pid)).removesuffix(b" (deleted)")
    except OSError:
        return b""


def environment_of(pid: int) -> dict[bytes, bytes]:
    entries = read_start(f"/proc/{pid}/environ", 4 * 2**20).split(b"\0")
    return dict(entry.partition(b"=")[::2] for entry in entries)


def has_loaded(pids: Iterable[int], library: re.Pattern[bytes]) -> bool:
    """Say whether any of these processes has mapped a file whose path matches."""
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            if library.search(file.read(2**22)):
                return True
    return False


def by_parent(table: Iterable[Process]) -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for found in table:
        children.setdefault(found.parent, []).append(found)
    return children


def with_descendants(roots: Iterable[int], children: dict[int, list[Process]]) -> set[int]:
    family, unvisited = set(roots), list(roots)
    while unvisited:
        new = [child.pid for child in children.get(unvisited.pop(), ()) if child.pid not in family]
        family.update(new)
        unvisited += new
    return family


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
