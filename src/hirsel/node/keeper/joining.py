"""This module starts one more process within a running rank: in its cgroup, and in its container."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import termios
from typing import NamedTuple, NoReturn

from hirsel.home.rlimits import set_limit
from hirsel.node.keeper.cgroups import Cgroup, write_control
from hirsel.node.keeper.conditions import Conditions
from hirsel.node.keeper.programs import CannotStart, shown
from hirsel.node.keeper.sessions import Duplicate, begin_session, c_strings
from hirsel.node.launch.protocol import DEFAULT_PATH

_libc = ctypes.CDLL(None, use_errno=True)
_NAMESPACES = ("user", "cgroup", "ipc", "uts", "net", "pid", "mnt")
"""The user namespace is first, since it gives the right to enter the others."""


class StillStarting(Exception):
    """The rank cannot be joined yet."""


class Joiner(NamedTuple):
    """This describes a process that is to join a rank."""

    argv: tuple[bytes, ...]
    env: dict[bytes, bytes]
    cwd: bytes
    umask: int
    conditions: Conditions
    streams: tuple[int, int, int]
    terminal: bool
    pid_variable: bytes | None = None
    """This variable is given its own pid."""
    beside: int | None = None
    """It enters the namespaces and the root folder of this process."""


def start_joiner(joiner: Joiner, cgroup: Cgroup | None) -> int:
    """Return its pid once the program runs. It leads a session, and is the keeper's child.

    It is forked, since the keeper itself must not enter a cgroup whose limit on RAM is set.
    """
    reader, writer = os.pipe()
    with open(reader, "rb") as news:
        try:
            if (pid := os.fork()) == 0:
                _become(joiner, cgroup, writer)
        finally:
            os.close(writer)
        told = dict(line.split(" ", 1) for line in news.read().decode().splitlines())
    if inner := told.pop("pid", None):
        os.waitpid(pid, 0)  # from then on, the keeper is the parent of the one in the container
        pid = int(inner)
    if told:
        os.waitpid(pid, 0)
        code, problem = told.popitem()
        raise CannotStart(int(code), problem)
    return pid


def _become(joiner: Joiner, cgroup: Cgroup | None, news: int) -> NoReturn:
    doing, missing = "cannot enter the job's container", 126
    try:
        if cgroup:
            with contextlib.suppress(OSError):  # the marks still find it
                write_control(f"{cgroup.path}/cgroup.procs", "0")
        if joiner.beside:
            _enter(joiner.beside)
            if inner := os.fork():  # only a child is in the new pid namespace
                os.write(news, b"pid %d\n" % inner)
                os._exit(0)
        doing = f"cannot enter the folder {shown(joiner.cwd)}"
        os.chdir(joiner.cwd)
        doing, missing = f"cannot run {shown(joiner.argv[0])}", 127
        begin_session([Duplicate(*each) for each in enumerate(joiner.streams)], joiner.conditions.niceness)
        if joiner.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.umask(joiner.umask)
        os.putenv(b"PATH", joiner.env.get(b"PATH", DEFAULT_PATH))
        if joiner.pid_variable:
            joiner.env[joiner.pid_variable] = b"%d" % os.getpid()
        execvpe, argv = _libc.execvpe, c_strings(joiner.argv)
        env = c_strings([*map(b"=".join, joiner.env.items())])
        for change in joiner.conditions.limits:
            set_limit(change.resource, change.wanted, change.hard)
        _check(execvpe(joiner.argv[0], argv, env))
    except OSError as error:
        code = missing if error.errno == errno.ENOENT else 126
        os.write(news, f"{code} {doing}: {error.strerror}\n".encode())
    finally:
        os._exit(126)


def _enter(pid: int) -> None:
    paths = ((f"/proc/{pid}/ns/{name}", f"/proc/self/ns/{name}") for name in _NAMESPACES)
    differing = [its for its, own in paths if os.path.exists(own) and not os.path.samefile(its, own)]
    root = os.open(f"/proc/{pid}/root", os.O_RDONLY)
    for descriptor in [os.open(path, os.O_RDONLY) for path in differing]:
        _check(_libc.setns(descriptor, 0))
    os.fchdir(root)
    os.chroot(".")


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
