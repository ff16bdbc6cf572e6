"""This module starts a program as the leader of a new session, with every signal at its default.

It calls the C library's `posix_spawn` itself. Python's wrapper has `setsid` only if Python was built
against glibc 2.26 or later, and the builds of conda-forge and uv are not.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from hirsel.home.rlimits import set_limit
from hirsel.node.keeper.conditions import Conditions

_libc = ctypes.CDLL(None, use_errno=True)
_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_Opaque = ctypes.c_uint64 * 64
"""This is room for the C library's `posix_spawnattr_t`, `posix_spawn_file_actions_t` or `sigset_t`."""
_SIGNALS = tuple(number for number in range(1, 32) if number not in (signal.SIGKILL, signal.SIGSTOP))
_AS_THE_KEEPER = Conditions()


class Open(NamedTuple):
    """The new process opens `path` as `descriptor`, after it has begun its session."""

    descriptor: int
    path: bytes
    flags: int


class Duplicate(NamedTuple):
    """The new process has a copy of `source` as `descriptor`."""

    descriptor: int
    source: int


Redirections = Sequence[Open | Duplicate]


class _Call(NamedTuple):
    """This is what both ways of starting a program need, with `argv` and `env` as C arrays."""

    program: bytes
    argv: object
    env: object
    redirections: Redirections
    conditions: Conditions


def start_session(
    program: bytes,
    argv: Sequence[bytes],
    env: Mapping[bytes, bytes],
    redirections: Redirections,
    conditions: Conditions = _AS_THE_KEEPER,
    blocked: tuple[int, ...] = (),
    pid_variable: bytes | None = None,
) -> int:
    """Return the pid once the program runs, or raise `OSError`. It starts with `blocked` masked.

    `pid_variable` is given the new process's own pid, for which it has to be forked.
    """
    variables = [*map(b"=".join, env.items())]
    call = _Call(program, c_strings(argv), c_strings(variables), redirections, conditions)
    if conditions.safe_for_keeper and not pid_variable and (attributes := _attributes(blocked)):
        return _spawn(call, attributes)
    return _fork(call, blocked, variables, pid_variable)


def c_strings(words: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    array = (ctypes.c_char_p * (len(words) + 1))()
    array[:-1] = [*words]
    return array


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


def _signal_set(numbers: Sequence[int]) -> object:
    signals = _Opaque()
    for number in numbers:
        _libc.sigaddset(signals, number)
    return signals


@functools.cache
def _attributes(blocked: tuple[int, ...]) -> object | None:
    """Return `None` where the C library itself is too old to begin a session, as on CentOS 7."""
    attributes = _Opaque()
    _check(_libc.posix_spawnattr_init(attributes))
    _check(_libc.posix_spawnattr_setsigdefault(attributes, _signal_set(_SIGNALS)))
    _check(_libc.posix_spawnattr_setsigmask(attributes, _signal_set(blocked)))
    refused = _libc.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)
    return None if refused else attributes


def _spawn(call: _Call, attributes: object) -> int:
    program, argv, env, redirections, conditions = call
    actions, pid = _Opaque(), ctypes.c_int()
    _check(_libc.posix_spawn_file_actions_init(actions))
    try:
        for each in redirections:
            if isinstance(each, Open):
                _check(_libc.posix_spawn_file_actions_addopen(actions, *each, 0o600))
            else:
                _check(_libc.posix_spawn_file_actions_adddup2(actions, each.source, each.descriptor))
        for change in conditions.limits:
            set_limit(change.resource, change.wanted, change.hard)
        _check(_libc.posix_spawn(ctypes.byref(pid), program, actions, attributes, argv, env))
    finally:
        for change in conditions.limits:
            set_limit(change.resource, change.soft, change.hard)
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _fork(call: _Call, blocked: tuple[int, ...], variables: list[bytes], pid_variable: bytes | None) -> int:
    """Start the program by forking. That is slower, but can set conditions in the new process itself."""
    reader, writer = os.pipe()
    with open(reader, "rb") as failures:
        try:
            if (pid := os.fork()) == 0:
                if pid_variable:
                    call = call._replace(env=c_strings([*variables, b"%s=%d" % (pid_variable, os.getpid())]))
                _become(call, blocked, writer)
        finally:
            os.close(writer)
        if error := failures.read():
            os.waitpid(pid, 0)
            _check(int(error))
    return pid


def begin_session(redirections: Redirections, niceness: int | None, blocked: tuple[int, ...] = ()) -> None:
    """Make a child that has just been forked the leader of a session, with its standard streams."""
    os.setsid()
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    for each in redirections:
        source = os.open(each.path, each.flags, 0o600) if isinstance(each, Open) else each.source
        os.dup2(source, each.descriptor)
    if niceness is not None:
        with contextlib.suppress(PermissionError):  # root in a container may lack the privilege
            os.setpriority(os.PRIO_PROCESS, 0, niceness)


def _become(call: _Call, blocked: tuple[int, ...], failures: int) -> NoReturn:
    program, argv, env, redirections, conditions = call
    try:
        begin_session(redirections, conditions.niceness, blocked)
        execve = _libc.execve  # looked up while there is still memory for that
        for change in conditions.limits:
            set_limit(change.resource, change.wanted, change.hard)
        execve(program, argv, env)
        _check(ctypes.get_errno())
    except OSError as error:
        os.write(failures, b"%d" % (error.errno or 0))
    finally:
        os._exit(126)
