"""This module starts one rank, with its arguments byte for byte and no shell in between."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import re
import shutil
import socket
import stat
from collections.abc import Container, Sequence

from hirsel.home.layout import Home
from hirsel.home.logs import chosen_log, own_log
from hirsel.home.users import UserHome
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.spec import Command
from hirsel.model.messages import Start, TaskOrder
from hirsel.node.keeper import processes
from hirsel.node.keeper.driver import Driver, Execution
from hirsel.node.keeper.programs import CannotStart, arguments, filled_in, shown
from hirsel.node.keeper.rank import Log, Rank
from hirsel.node.keeper.sessions import Duplicate, Open
from hirsel.node.keeper.stdin import Stdin
from hirsel.node.keeper.terminal import Terminal
from hirsel.node.keeper.torch_cap import cap_torch
from hirsel.node.launch.protocol import Launch, clock

_PORTS = range(20_000, 29_400)
"""These are below the range that Linux gives to outgoing connections, and below PyTorch's defaults."""
_MOST_FOUND = 256


class NoRoomForLogs(Exception):
    """A log cannot be written, which is the node's fault and not the job's."""


def free_port(taken: Container[int]) -> int:
    for _ in range(1000):
        port = random.choice(_PORTS)
        with socket.socket() as trial, contextlib.suppress(OSError):
            if port not in taken:
                trial.bind(("", port))
                return port
    raise CannotStart(125, f"no TCP port from {_PORTS[0]} to {_PORTS[-1]} is free")


class Spawner:
    """The spawner prepares a rank's variables, logs and standard input, and has the driver start it."""

    def __init__(self, home: Home, driver: Driver, mark_base: int) -> None:
        self._home, self._driver = home, driver
        self._mark = mark_base
        self._found: dict[int, tuple[int, bytes, bytes]] = {}
        """This holds, by allocation, the first ticket last sent, and its program's name and path."""
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._checkpoints = os.fsencode(
            os.path.realpath(home.checkpoints) if os.path.islink(home.checkpoints) else home.checkpoints
        )
        self._savers_lock = os.fsencode(home.savers_lock)
        shutil.rmtree(home.progress, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.mkdir(home.progress, 0o700)

    def spawn(self, launch: Launch, task: TaskOrder, number: int, running: Sequence[Rank]) -> Rank:
        start, setup = launch.start, launch.setups[number]
        command, env = start.command, setup.env
        assert command is not None
        argv = arguments(start, task)
        program = self._find(start, argv[0], env)
        if setup.cap_fraction is not None:
            cap_torch(env, program, command.cwd, setup.cap_fraction)
            setup.cap_fraction = None  # the tasks that follow share this environment
        self._mark += 1
        self._add_task_variables(env, start, command, task)
        if number == 0:
            env[b"HIRSEL_PROGRESS"] = os.fsencode(f"{self._home.progress}/{self._mark:x}")
        opened: list[int] = []
        stdin: Stdin | None = None
        source = self._null
        cores = (
            _free_cores(setup.cores, start.places[number].millicpus // 1000, running) if setup.cores else ()
        )
        umask = os.umask(command.umask)
        try:
            logs = self._open_logs(start, command, task, number, env, opened)
            redirections: list[Open | Duplicate] = [Duplicate(1, opened[0]), Duplicate(2, opened[-1])]
            if start.stdin and number == 0 and command.terminal:
                stdin = terminal = _new_terminal(opened[0], command.terminal)
                # Opened by the new session's leader, it becomes the controlling terminal.
                redirections = [
                    Open(0, os.fsencode(terminal.path), os.O_RDWR),
                    Duplicate(1, 0),
                    Duplicate(2, 0),
                ]
            else:
                if start.stdin and number == 0:
                    source, sink = os.pipe()
                    opened.append(source)
                    stdin = Stdin(sink)
                redirections.append(Duplicate(0, source))
            if start.hosts is not None:
                hostfile = self._write_hostfile(start, task, [host for host, _ in start.hosts])
                env[b"HIRSEL_HOSTFILE"] = path = os.fsencode(hostfile)
                # Or it would use the whole allocation. Another launcher's calls of srun are its own affair.
                if os.path.basename(program) == b"srun":
                    env |= {b"SLURM_HOSTFILE": path, b"SLURM_DISTRIBUTION": b"arbitrary"}
                argv = filled_in(argv, {b"{hostfile}": path, b"{ranks}": b"%d" % len(start.hosts)})
            execution = Execution(program, argv, command, setup, redirections, cores, self._mark)
            leader = self._driver.start(execution)
        except BaseException:
            if stdin:
                stdin.close()
            raise
        finally:
            os.umask(umask)
            for descriptor in opened:
                os.close(descriptor)
        return Rank(
            key=(task.ticket, number),
            start=start,
            leader=leader,
            began=clock(),
            logs=logs,
            time_limit=start.time_limit,
            grace=start.grace,
            stdin=stdin,
            program=program,
            cores=cores,
            progress_file=env.get(b"HIRSEL_PROGRESS"),
        )

    def _find(self, start: Start, name: bytes, env: dict[bytes, bytes]) -> bytes:
        """Find the program. Tasks that were sent together start within a moment, so PATH is searched once."""
        assert start.command is not None
        if (found := self._found.get(start.grant)) and found[:2] == (start.tasks[0].ticket, name):
            with contextlib.suppress(OSError):
                os.chdir(start.command.cwd)
                return found[2]
        program = self._driver.find(name, start.command, env)
        if len(start.tasks) > 1:
            if len(self._found) >= _MOST_FOUND:
                self._found.clear()
            self._found[start.grant] = start.tasks[0].ticket, name, program
        return program

    def _write_hostfile(self, start: Start, task: TaskOrder, hosts: list[str]) -> str:
        """Write one line for each rank, a form that every MPI reads. It is kept and pruned with the logs."""
        assert start.command is not None
        path = f"{self._home.logs}/{job_folder(start.job, start.command.tag)}/{task.ticket}.hosts"
        try:
            with open(self._create_own(path), "w") as file:
                file.writelines(f"{host}\n" for host in hosts)
        except OSError as error:
            raise self._no_logs(error) from None
        return path

    def _create_own(self, path: str) -> int:
        """Create a file that only this user can read, whatever the job's umask is."""
        umask = os.umask(0o077)
        try:
            return _create(path, os.O_TRUNC, 0o600)
        finally:
            os.umask(umask)

    def _no_logs(self, error: OSError) -> Exception:
        """Blame the node, unless it is what one user has done to their own folder or their disk quota."""
        problem = f"{self._home.logs}: {error.strerror}"
        if isinstance(self._home, UserHome) and error.errno != errno.ENOSPC:
            return CannotStart(126, f"cannot write its log in {problem}")
        return NoRoomForLogs(problem)

    def _add_task_variables(
        self, env: dict[bytes, bytes], start: Start, command: Command, task: TaskOrder
    ) -> None:
        folder = command.checkpoints(start.job, task.index if start.array else None)
        if start.array:
            env[b"HIRSEL_ARRAY_INDEX"] = b"%d" % task.index
        env[b"HIRSEL_CHECKPOINT_DIR"] = os.path.join(self._checkpoints, folder)
        env.pop(b"HIRSEL_CHECKPOINT_ACCESS", None)
        if command.resume_from:
            env[b"HIRSEL_RESUME_FROM"] = b"%d" % command.resume_from[0]
        if task.key:
            env[b"HIRSEL_CHECKPOINT_ACCESS"] = os.fsencode(
                f"{task.ticket}:{task.key}:{self._home.reached_at}"
            )
        env[b"HIRSEL_SAVERS_LOCK"] = self._savers_lock
        env[b"HIRSEL_ATTEMPT"] = b"%d" % task.attempt
        env[processes.MARK_VARIABLE] = b"%d" % self._mark

    def _open_logs(
        self,
        start: Start,
        command: Command,
        task: TaskOrder,
        number: int,
        env: dict[bytes, bytes],
        opened: list[int],
    ) -> tuple[Log, Log | None]:
        merged = command.output is not None and command.error in (None, command.output)
        logs = []
        for stream, pattern in enumerate([command.output] if merged else [command.output, command.error]):
            if pattern is None:
                index = task.index if start.array else None
                own = own_log(
                    self._home.logs, job_folder(start.job, command.tag), index, task.attempt, number, stream
                )
                try:
                    opened.append(self._create_own(own))
                except OSError as error:
                    raise self._no_logs(error) from None
                logs.append(Log(own, 0))
                continue
            values = {b"job": start.job, b"id": start.job, b"index": task.index}
            values |= {b"rank": number, b"attempt": task.attempt}
            fields = {name: b"%d" % value for name, value in values.items()}
            fields[b"name"] = re.sub(rb"[/\0]|^\.", b"_", start.name.encode())
            fields[b"node"] = env[b"HIRSEL_NODE"]
            path = os.path.join(command.cwd, chosen_log(pattern, fields, start.world_size > 1))
            try:
                opened.append(_create(path, os.O_NONBLOCK, 0o666))  # a FIFO with no reader must not hang us
            except OSError as error:
                raise CannotStart(126, f"cannot write {shown(path)}: {error.strerror}") from None
            os.set_blocking(opened[-1], True)
            found = os.fstat(opened[-1])
            logs.append(Log(path, found.st_size if stat.S_ISREG(found.st_mode) else 0))
        return logs[0], None if merged else logs[1]


def _new_terminal(log: int, size: tuple[int, int]) -> Terminal:
    try:
        return Terminal(log, size)
    except OSError as error:
        raise CannotStart(125, f"no terminal can be opened: {error.strerror}") from None


def _free_cores(preferred: Sequence[int], count: int, running: Sequence[Rank]) -> tuple[int, ...]:
    taken = {core for rank in running for core in rank.cores}
    cores = tuple(core for core in preferred if core not in taken)[:count]
    return cores if len(cores) == count else ()


def _create(path: str | bytes, flags: int, mode: int) -> int:
    flags |= os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    try:
        return os.open(path, flags, mode)
    except FileNotFoundError:
        try:
            os.mkdir(os.path.dirname(path))
        except OSError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, mode)
