"""This module holds the channel that leads to commands within a rank: `hirsel exec`, or a step's tasks.

They have the rank's mark and cgroup, so whatever measures, freezes or stops the rank finds them.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import termios
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap

from hirsel.model.channels import Answer, Event, Execute, Process
from hirsel.model.gpus.out_of_memory import SEARCHED_BYTES, out_of_gpu_memory
from hirsel.node.keeper import processes
from hirsel.node.keeper.channels.channel import Channel
from hirsel.node.keeper.conditions import conditions_for
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.joining import Joiner, StillStarting
from hirsel.node.keeper.mpi.step_world import StepWorld
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.programs import OWN_FILES, CannotStart, shown
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.stdin import Stdin
from hirsel.node.keeper.supervisor import LEFTOVER_GRACE, Supervisor
from hirsel.node.keeper.torch_cap import cap_torch
from hirsel.node.keeper.tripwires import Tripwires
from hirsel.node.launch.protocol import clock
from hirsel.node.launch.steps import step_environment

_MARK_VARIABLE = b"HIRSEL_EXEC_MARK"
_LINGER = 1.0
"""After a process has exited, those that share its output have this long to finish writing."""
_LAST_READS = 16
"""This many reads empty the largest pipe."""
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND


@dataclass(slots=True, eq=False)
class _Child:
    """This is a process whose end has yet to become an event."""

    number: int
    pid: int = 0
    sink: Stdin | None = None
    terminal: bool = False
    wait_status: int | None = None
    over_at: float = math.inf
    files: dict[bytes, int] = field(default_factory=dict)
    """With `--gpu auto`, these are a step's output files, each with its size before the task began."""


class ExecChannel(Channel):
    """This channel starts its processes, carries their standard streams, and tells how each ended."""

    room = 16 * 2**20
    """A step keeps running through a restart of the controller until it has written this much."""

    def __init__(self, rank: Rank, poller: Poller, supervisor: Supervisor, driver: Driver) -> None:
        super().__init__(rank, poller)
        self.tripwires = Tripwires()
        self._supervisor, self._driver = supervisor, driver
        self._children: list[_Child] = []
        self._mark = os.urandom(8).hex().encode()
        self.is_step = False
        self._world: StepWorld | None = None
        self._kill_at = math.inf
        self._tails: dict[tuple[int, int], bytes] = {}
        """By process and stream, the last output of a step that is searched."""

    @property
    def _is_searched(self) -> bool:
        """Say whether to look for a lack of GPU memory here, as a step's output may bypass its rank's."""
        return self.is_step and self.rank.start.auto_share

    def _add(self, event: Event) -> None:
        super()._add(event)
        if event.data and self._is_searched:
            key = event.process, event.stream
            self._tails[key] = (self._tails.get(key, b"") + event.data)[-SEARCHED_BYTES:]

    @property
    def pmi_port(self) -> int | None:
        return self._world.go.pmi_port if self._world else None

    def start(self, request: Execute, world: StepWorld | None = None) -> None:
        self.is_step, self._world, own = request.step, world, self.rank.setup.env
        env = step_environment(request.env, own, request.threads) if request.step else own | request.env
        envs = [env | process.env | {_MARK_VARIABLE: self._mark} for process in request.processes]
        if world:
            world.wire(envs)
        for path in {path for x in request.processes for path in x.files[1:] if path and request.truncate}:
            with contextlib.suppress(OSError):  # opening it will say what is wrong
                if not path.startswith(OWN_FILES):
                    os.truncate(path, 0)
        for number, process in enumerate(request.processes):
            child = _Child(number, terminal=process.terminal is not None)
            try:
                self._start(child, request, process, envs[number])
            except StillStarting:
                self.close()
                if world:
                    world.close()
                raise
            except (CannotStart, OSError) as error:
                self._drop_streams_of(child)
                code = error.code if isinstance(error, CannotStart) else 125
                self._add(Event(number, code=code, problem=str(error)))

    def _start(self, child: _Child, request: Execute, process: Process, env: dict[bytes, bytes]) -> None:
        command = self.rank.start.command
        assert command is not None
        umask = command.umask if request.umask is None else request.umask
        cwd = os.path.join(command.cwd, request.cwd) if request.cwd else command.cwd
        if process.cap_fraction and not self.rank.setup.container:
            name, folders = request.argv[0], env.get(b"PATH", b"").split(b":")
            searched = b":".join(os.path.join(cwd, folder) for folder in folders)
            if program := name if b"/" in name else shutil.which(name, path=os.fsdecode(searched)):
                cap_torch(env, program, cwd, process.cap_fraction)
        with contextlib.ExitStack() as far_ends:
            streams: list[int] = []
            for stream, path in enumerate(process.files):
                if path is None and process.terminal and streams:
                    streams.append(streams[0])
                    continue
                if path is not None:
                    streams.append(_open_file(path, stream, umask))
                    if stream and self._is_searched:
                        child.files[path] = os.fstat(streams[-1]).st_size
                elif process.terminal:
                    streams.append(self._open_terminal(child, process.terminal))
                else:
                    streams.append(self._open_pipe(child, stream))
                far_ends.callback(os.close, streams[-1])
            joiner = Joiner(
                argv=request.argv,
                env=env,
                cwd=cwd,
                umask=umask,
                conditions=conditions_for(request.limits or command.limits, command.niceness),
                streams=(streams[0], streams[1], streams[2]),
                terminal=child.terminal,
                pid_variable=b"SLURM_TASK_PID" if request.step else None,
            )
            child.pid = self._driver.join(self.rank, joiner, self._supervisor.running)
        self._children.append(child)
        self._supervisor.on_exit[child.pid] = partial(self._on_exit, child)
        if self.is_step:
            self.rank.step_tasks.add(child.pid)
        self.tripwires.add(child.pid)

    def _open_pipe(self, child: _Child, stream: int) -> int:
        source, sink = os.pipe()
        if stream:
            self._add_source(source, child.number, stream)
            return sink
        child.sink = Stdin(sink)
        self._sinks.append(child.sink)
        return source

    def _open_terminal(self, child: _Child, size: tuple[int, int]) -> int:
        master, far = os.openpty()
        termios.tcsetwinsize(master, size)
        child.sink = Stdin(master)
        self._sinks.append(child.sink)
        self._add_source(os.dup(master), child.number, 1)
        return far

    def resize(self, size: tuple[int, int]) -> None:
        for child in self._children:
            if child.terminal and child.sink and child.sink.descriptor is not None:
                termios.tcsetwinsize(child.sink.descriptor, size)

    def signal(self, number: int) -> int:
        """Signal a step's tasks alone, as Slurm does, and a command's whole group, as a terminal does."""
        pids = [child.pid for child in self._children if child.wait_status is None]
        if number == signal.SIGKILL:
            self._kill()
        else:
            processes.send_signal(pids if self.is_step else [-pid for pid in pids], number)
        return len(pids)

    def give_grace(self) -> None:
        """Kill a step after the job's grace time. Scripts count on SIGTERM to `srun` to end it."""
        if self.is_step and self._children:
            self._kill_at = min(self._kill_at, clock() + self.rank.grace)

    def next_deadline(self) -> float:
        look_at = self._world.look_at if self._world else math.inf
        return min([self._kill_at, look_at, *(child.over_at for child in self._children)])

    def step(self, answer: Callable[[int, Answer], None]) -> None:
        if self._kill_at <= clock() or (self._world and self._world.has_just_broken()):
            self._kill_at = math.inf
            self._kill()
        for child in list(self._children):
            if child.wait_status is not None:
                if child.over_at <= clock() or not self._sources_of(child):
                    self._end(child, child.wait_status)
            elif child.terminal and self.rank.status:  # a shell ignores SIGTERM, and would hold the job up
                self._drop_streams_of(child)
        if not (self._children or self.finished):
            self.finished, self._kill_at = True, math.inf
            if self.is_step:
                self._kill()
            if self._world:
                self._world.close()
        super().step(answer)

    def close(self) -> None:
        """Kill a step. Hang up on a command, and kill it if it stays."""
        self._drop_streams()
        if self._children and self.signal(signal.SIGKILL if self.is_step else signal.SIGHUP):
            self._kill_at = min(self._kill_at, clock() + LEFTOVER_GRACE)

    def _on_exit(self, child: _Child, wait_status: int) -> None:
        child.wait_status, child.over_at = wait_status, clock() + _LINGER
        self.rank.step_tasks.discard(child.pid)
        if self._world:
            self._world.task_ended(child.number, wait_status)

    def _end(self, child: _Child, wait_status: int) -> None:
        for descriptor in self._sources_of(child):
            all(self._take(descriptor) for _ in range(_LAST_READS))
        self._drop_streams_of(child)
        self._children.remove(child)
        tails = [self._tails.pop((child.number, stream), b"") for stream in (1, 2)]
        if wait_status and self._is_searched and not self.rank.step_gpu_oom:
            tails += starmap(_end_of, child.files.items())
            self.rank.step_gpu_oom = out_of_gpu_memory(b"\n".join(tails))
        code = os.waitstatus_to_exitcode(wait_status)
        if self._world and self._world.abort_status is not None:
            code = self._world.abort_status
        self._add(
            Event(child.number, code=code)
            if code >= 0
            else Event(child.number, code=128 - code, signal=-code)
        )

    def _sources_of(self, child: _Child) -> list[int]:
        return [descriptor for descriptor, (number, _) in self._sources.items() if number == child.number]

    def _drop_streams_of(self, child: _Child) -> None:
        for descriptor in self._sources_of(child):
            self._drop_source(descriptor)
        if child.sink:
            self._drop_sink(child.sink)

    def _kill(self) -> None:
        """Kill the processes and all that came from them, even in another session."""
        roots, running = (
            {child.pid for child in self._children if child.wait_status is None},
            self._supervisor.running,
        )
        if self.rank in running:
            table = list(
                filter(None, map(processes.process, self._driver.processes([self.rank], running)[self.rank]))
            )
            orphans = (each.pid for each in table if each.parent == os.getpid() or self.rank.setup.container)
            roots.update(
                pid for pid in orphans if processes.environment_of(pid).get(_MARK_VARIABLE) == self._mark
            )
            processes.send_signal(
                processes.with_descendants(roots, processes.by_parent(table)), signal.SIGKILL
            )
        self.tripwires.trip()


def _end_of(path: bytes, since: int) -> bytes:
    """Return the last of what a regular file has gained since it had this size."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(since, os.fstat(file.fileno()).st_size - SEARCHED_BYTES))
                return file.read(SEARCHED_BYTES)
    return b""


def _open_file(path: bytes, stream: int, umask: int) -> int:
    """Open a standard stream's file. A FIFO with nobody at its other end must not hold the keeper up."""
    if path.startswith(OWN_FILES):
        raise CannotStart(1, f"cannot open {shown(path)}, which would be the keeper's own")
    before = os.umask(umask)
    try:
        descriptor = os.open(
            path, (_OUTPUT_FLAGS if stream else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOCTTY, 0o666
        )
    except OSError as error:
        raise CannotStart(1, f"cannot open {shown(path)}: {error.strerror}") from None
    finally:
        os.umask(before)
    os.set_blocking(descriptor, True)
    return descriptor
