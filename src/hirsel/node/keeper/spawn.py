"""This module starts one rank, with its arguments byte for byte and no shell in between."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import shutil
import socket
from collections.abc import Container, Sequence

from hirsel.home.layout import Home
from hirsel.home.users import UserHome
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.spec import Command, filled_in
from hirsel.model.messages import Start, TaskOrder
from hirsel.node.keeper import batch, processes
from hirsel.node.keeper.driver import Driver, Execution
from hirsel.node.keeper.output.files import create_private
from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.programs import CannotStart, arguments
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.server_ports import take_port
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
    """The spawner prepares a rank's variables and standard streams, and has the driver start it."""

    def __init__(self, home: Home, driver: Driver, mark_base: int) -> None:
        self._home, self._driver = home, driver
        self._mark = mark_base
        self._found: dict[int, tuple[int, bytes, bytes]] = {}
        """This holds, by allocation, the first ticket last sent, and its program's name and path."""
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._checkpoints = os.fsencode(
            os.path.realpath(home.checkpoints) if os.path.islink(home.checkpoints) else home.checkpoints
        )
        self._savers_lock, self._progress = os.fsencode(home.savers_lock), os.fsencode(home.progress)
        shutil.rmtree(home.progress, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.mkdir(home.progress, 0o700)

    def spawn(
        self, launch: Launch, task: TaskOrder, number: int, output: RankOutput, running: Sequence[Rank]
    ) -> Rank:
        if output.failure:
            raise output.failure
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
        if command.batch and command.batch.script and number == 0:
            argv += [os.fsencode(batch.script_path(self._home, start)), *command.argv[1:]]
        if number == 0:
            env[b"HIRSEL_PROGRESS"] = b"%s/%x" % (self._progress, self._mark)
        env[b"HIRSEL_RESULTS"] = b"%s/%x.results" % (self._progress, self._mark)
        opened: list[int] = []
        stdin: Stdin | None = None
        source = self._null
        cores = (
            _free_cores(setup.cores, start.places[number].millicpus // 1000, running) if setup.cores else ()
        )
        own: dict[bytes, bytes] = {}
        if port := None if start.port is None else take_port(start.port, number):
            env[b"HIRSEL_PORT"] = own[b"{port}"] = b"%d" % port.number
        umask = os.umask(command.umask)
        try:
            redirections: list[Open | Duplicate]
            if start.stdin and number == 0 and command.terminal:
                stdin = terminal = _new_terminal(output, command.terminal)
                # Opened by the new session's leader, it becomes the controlling terminal.
                redirections = [
                    Open(0, os.fsencode(terminal.path), os.O_RDWR),
                    Duplicate(1, 0),
                    Duplicate(2, 0),
                ]
            else:
                for stream in range(output.streams):
                    opened.append(_pipe(output, stream))
                redirections = [Duplicate(1, opened[0]), Duplicate(2, opened[-1])]
                if start.stdin and number == 0:
                    source, sink = os.pipe()
                    opened.append(source)
                    stdin = Stdin(sink)
                elif command.batch and command.batch.input and number == 0:
                    opened.append(source := batch.open_input(command.batch, start, task, env))
                redirections.append(Duplicate(0, source))
            if start.hosts is not None:
                hostfile = self._hostfile(start, task)
                env[b"HIRSEL_HOSTFILE"] = path = os.fsencode(hostfile)
                # Or it would use the whole allocation. Another launcher's calls of srun are its own affair.
                if os.path.basename(program) == b"srun":
                    env |= {b"SLURM_HOSTFILE": path, b"SLURM_DISTRIBUTION": b"arbitrary"}
                own |= {b"{hostfile}": path, b"{ranks}": b"%d" % len(start.hosts)}
            if own and start.array and not command.batch:
                argv = command.arguments(task.index, task.line, task.parameters, own)
            elif own:
                argv = filled_in(argv, own)
            execution = Execution(program, argv, command, setup, redirections, cores, self._mark)
            if not start.ahead:
                output.watch()
            leader = self._driver.start(execution)
        except BaseException:
            if stdin:
                stdin.close()
            if port:
                port.release()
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
            output=output,
            time_limit=start.time_limit,
            grace=start.grace,
            stdin=stdin,
            program=program,
            cores=cores,
            port=port,
            results_file=env[b"HIRSEL_RESULTS"],
            setup=setup,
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

    def _hostfile(self, start: Start, task: TaskOrder) -> str:
        assert start.command is not None
        return f"{self._home.logs}/{job_folder(start.job, start.command.tag)}/{task.ticket}.hosts"

    def write_hostfile(self, start: Start, task: TaskOrder) -> None:
        """Write one line for each rank, a form that every MPI reads. It is kept and pruned with the logs."""
        try:
            with open(create_private(self._hostfile(start, task)), "w") as file:
                file.writelines(f"{host}\n" for host, _ in start.hosts or ())
        except OSError as error:
            raise self._no_logs(error) from None

    def write_script(self, start: Start, task: TaskOrder, script: bytes) -> None:
        try:
            batch.write_script(batch.script_path(self._home, start), script, task.ticket)
        except OSError as error:
            raise self._no_logs(error) from None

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
        if command.batch:
            batch.add_variables(env, self._home, start, task)
        env[b"HIRSEL_SAVERS_LOCK"] = self._savers_lock
        env[b"HIRSEL_ATTEMPT"] = b"%d" % task.attempt
        env[processes.MARK_VARIABLE] = b"%d" % self._mark


def _pipe(output: RankOutput, stream: int) -> int:
    """Make a stream's pipe, and return the end that the rank writes to."""
    source, sink = os.pipe()
    output.add_source(stream, source)
    os.set_blocking(source, False)
    return sink


def _new_terminal(output: RankOutput, size: tuple[int, int]) -> Terminal:
    try:
        return Terminal(output, size)
    except OSError as error:
        raise CannotStart(125, f"no terminal can be opened: {error.strerror}") from None


def _free_cores(preferred: Sequence[int], count: int, running: Sequence[Rank]) -> tuple[int, ...]:
    taken = {core for rank in running for core in rank.cores}
    cores = tuple(core for core in preferred if core not in taken)[:count]
    return cores if len(cores) == count else ()
