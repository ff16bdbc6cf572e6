"""This module holds the driver that runs a rank in a container, and any other rank as it would be run anyway.

A runtime's processes all descend from the keeper and keep the rank's mark, so they are found like any others.
What differs is who gets a signal: the runtime must outlive the rank's own processes, or their files would
vanish under them and the container would not be removed.
"""

from __future__ import annotations

import math
import os
import resource
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from hirsel.home.layout import Home
from hirsel.home.rlimits import get_limit
from hirsel.model.jobs.spec import Command, Mount
from hirsel.node.images.runtimes import HOW_TO_DESCRIBE_CARDS, PODMAN, describes_nvidia_cards
from hirsel.node.keeper import processes
from hirsel.node.keeper.containers import commands, scratch
from hirsel.node.keeper.containers.mounts import make_mount_points, mounts_for
from hirsel.node.keeper.driver import Driver, Execution
from hirsel.node.keeper.joining import Joiner, StillStarting
from hirsel.node.keeper.programs import CannotStart, enter_folder, shown
from hirsel.node.keeper.rank import Leader, Rank
from hirsel.node.keeper.reading import read_start
from hirsel.node.keeper.sessions import Open
from hirsel.node.keeper.tripwires import Tripwires
from hirsel.node.launch.protocol import clock

_POLL_INTERVAL = 0.02
_REMOVAL_TIMEOUT = 10.0
"""Once a container has been killed, Podman has this many seconds to remove it before it is killed too."""
_APPTAINERS_EXEC = b"/.singularity.d/actions/exec"


@dataclass(slots=True, eq=False)
class _Container:
    """This is the driver's record of one rank's container."""

    folder: bytes
    source: bytes
    podman: bool
    tripwires: Tripwires = field(default_factory=Tripwires)
    started: bool = False
    """The rank's program has been seen to run."""
    pending: int | None = None
    """This signal came before there was a program to take it."""
    killed_at: float = math.inf
    forced: bool = False
    frozen: bool = False
    """The runtime's own processes are stopped. Otherwise it gets no SIGCONT, which it would pass on."""


class ContainerDriver:
    """This driver wraps a rank's command in its runtime's, and has another driver run that."""

    def __init__(self, inner: Driver, home: Home, mark_base: int) -> None:
        self._inner, self._home, self._folders = inner, home, scratch.ScratchFolders(mark_base)
        self._containers: dict[int, _Container] = {}
        """These are keyed by their ranks' marks."""
        self._look_at = math.inf
        self.identify = inner.identify

    def images_in_use(self) -> Iterator[bytes]:
        return (container.source for container in self._containers.values())

    def find(self, name: bytes, command: Command, env: dict[bytes, bytes]) -> bytes:
        if command.container is None:
            return self._inner.find(name, command, env)
        enter_folder(command)
        for mount in command.container.mounts:
            if not os.path.exists(mount.source):
                raise CannotStart(126, f"there is no {shown(mount.source)} to mount")
        return name

    def start(self, execution: Execution) -> Leader:
        if (setup := execution.setup.container) is None:
            return self._inner.start(execution)
        if setup.runtime == PODMAN and setup.nvidia_cards and not describes_nvidia_cards():
            raise CannotStart(125, f"Podman knows none of its cards; {HOW_TO_DESCRIBE_CARDS}")
        container = _Container(self._folders.make(), setup.source, setup.runtime == PODMAN)
        savers_lock = container.folder + b"/savers.lock"
        try:
            os.mknod(savers_lock)
            argv, env = self._command(execution, container, savers_lock)
            env[processes.MARK_VARIABLE] = b"%d" % execution.mark
            wrapped = execution._replace(program=argv[0], argv=argv, setup=replace(execution.setup, env=env))
            leader = self._inner.start(wrapped)
        except BaseException:
            scratch.remove(container.folder, container_too=False)
            raise
        self._containers[execution.mark] = container
        container.tripwires.add(leader.pid)
        if container.podman:
            self._look_soon()
        return leader._replace(savers_lock=os.fsdecode(savers_lock))

    def _command(
        self, execution: Execution, container: _Container, savers_lock: bytes
    ) -> tuple[list[bytes], dict[bytes, bytes]]:
        setup, folder, argv = execution.setup, container.folder, execution.argv
        assert setup.container is not None
        own = [Mount(savers_lock, savers_lock)]
        if not container.podman:  # its image cannot be written
            for name, target in ((b"/tmp", b"/tmp"), (b"/var-tmp", b"/var/tmp")):
                os.mkdir(folder + name, 0o700)
                own.append(Mount(folder + name, target))
        elif container.source.startswith(b"/") and os.path.exists(container.source + _APPTAINERS_EXEC):
            argv = [_APPTAINERS_EXEC, *argv]  # which sets the image's variables
        plan = commands.Plan(
            program=os.fsencode(setup.container.program),
            source=container.source,
            argv=argv,
            env=setup.env | {b"HIRSEL_SAVERS_LOCK": savers_lock},
            cwd=execution.command.cwd,
            mounts=mounts_for(execution, self._home, own),
            nvidia_cards=setup.container.nvidia_cards,
            device_files=setup.device_files,
            as_root=os.geteuid() == 0,
            ids=(os.geteuid(), os.getegid()),
            alone=setup.container.alone,
        )
        env = commands.runtime_environment(plan.program, os.environb, setup.env, pull=False)
        if not container.podman:
            make_mount_points(plan.mounts)
            return commands.apptainer(plan, env, folder + b"/tmp")
        name = os.path.basename(folder)
        scratch.note_removal(folder, commands.podman_removal(plan.program, name), env)
        options = [b"--name=" + name, b"--pidfile=%s/pid" % folder, b"--umask=%04o" % execution.command.umask]
        options += [b"--tty"] * isinstance(execution.redirections[0], Open)
        return commands.podman(plan, env, [*options, *_limit_options(execution.command)])

    def join(self, rank: Rank, joiner: Joiner, running: Sequence[Rank]) -> int:
        """Start it beside the container's oldest program, whose variables include the image's."""
        if container := self._containers.get(rank.leader.mark):
            inside = _programs(rank, container, self.processes([rank], running)[rank])
            oldest = min(
                filter(None, map(processes.process, inside)), key=attrgetter("birth", "pid"), default=None
            )
            if oldest is None:
                raise StillStarting("its container has not started")
            changed = dict(joiner.env.items() - rank.setup.env.items())
            env = (processes.environment_of(oldest.pid) or joiner.env) | changed
            joiner = joiner._replace(env=env, beside=oldest.pid)
        return self._inner.join(rank, joiner, running)

    def processes(self, ranks: Sequence[Rank], running: Sequence[Rank]) -> dict[Rank, set[int]]:
        found = self._inner.processes(ranks, running)
        for rank, pids in found.items() if self._containers else ():
            if (container := self._containers.get(rank.leader.mark)) and container.podman:
                pids -= {pid for pid in pids if _is_podmans_pause(pid)}
        return found

    def signal(self, rank: Rank, pids: set[int], number: int) -> None:
        container = self._containers.get(rank.leader.mark)
        if container is None:
            self._inner.signal(rank, pids, number)
        elif number in (signal.SIGSTOP, signal.SIGCONT):
            everyone = container.frozen or number == signal.SIGSTOP
            self._inner.signal(rank, pids if everyone else _programs(rank, container, pids), number)
            container.frozen = number == signal.SIGSTOP
        elif number == signal.SIGKILL:
            self._kill(rank, container, pids)
        elif pids == {rank.leader.pid} and container.started and number != signal.SIGTERM:
            self._inner.signal(rank, {rank.signal_pid or rank.leader.pid}, number)
        elif inside := _programs(rank, container, pids):
            container.started = True
            self._inner.signal(rank, inside, number)
        elif rank.status and not container.podman:  # only the helper that mounts its image is left
            self._inner.signal(rank, pids, number)
        elif not container.started and number == signal.SIGTERM:
            container.pending = number
            self._look_soon()
        elif number != signal.SIGTERM:
            self._inner.signal(rank, pids, number)

    def _kill(self, rank: Rank, container: _Container, pids: set[int]) -> None:
        container.killed_at = min(container.killed_at, clock())
        ran = container.started or rank.status
        if container.podman and ran and clock() < container.killed_at + _REMOVAL_TIMEOUT:
            inside = {pid for pid in pids if pid != rank.leader.pid and _has_own_root(pid)}
            processes.send_signal(inside, signal.SIGKILL)
            processes.send_signal(pids - inside if container.frozen else (), signal.SIGCONT)
            container.frozen = False
        else:
            container.forced = True
            self._inner.signal(rank, pids, signal.SIGKILL)

    def release(self, rank: Rank) -> None:
        if container := self._containers.pop(rank.leader.mark, None):
            container.tripwires.trip()
            status = os.waitstatus_to_exitcode(rank.status.wait_status) if rank.status else -1
            scratch.remove(container.folder, container_too=container.forced or status < 0 or status >= 125)
        self._inner.release(rank)

    def next_deadline(self) -> float:
        return self._look_at

    def step(self, running: Sequence[Rank]) -> None:
        """Follow the containers that are starting, until their programs run."""
        if self._look_at > clock():
            return
        self._look_at = math.inf
        for rank in running:
            container = self._containers.get(rank.leader.mark)
            if (
                not container
                or container.started
                or rank.status
                or not (container.podman or container.pending)
            ):
                continue
            if not container.podman or _podmans_init_runs(container):
                inside = _programs(rank, container, self.processes([rank], running)[rank])
                container.started = bool(inside)
                if inside and container.podman:
                    # Its group is not the runtime's. When its first process dies, the kernel kills the rest.
                    rank.signal_pid = min(inside, key=processes.own_pid)
                    container.tripwires.add(rank.signal_pid)
                if container.pending:
                    processes.send_signal(inside, container.pending)
            if not container.started:
                self._look_soon()

    def _look_soon(self) -> None:
        self._look_at = min(self._look_at, clock() + _POLL_INTERVAL)


def _programs(rank: Rank, container: _Container, pids: set[int]) -> set[int]:
    """Return those of the pids that are the job's own. An init would pass a signal on, and double it."""
    if container.podman and not _podmans_init_runs(container):
        return set()
    return {pid for pid in pids - {rank.leader.pid} if _has_own_root(pid) and processes.own_pid(pid) != 1}


def _podmans_init_runs(container: _Container) -> bool:
    """Say cheaply whether the container has got past being set up, so that a look at /proc is worth while."""
    pid = read_start(container.folder + b"/pid", 32).strip()
    return pid.isdigit() and read_start(b"/proc/%s/comm" % pid, 32).endswith(b"init\n")


def _has_own_root(pid: int) -> bool:
    try:
        return not os.path.samefile(f"/proc/{pid}/root", "/")
    except OSError as error:
        return isinstance(error, PermissionError)


def _is_podmans_pause(pid: int) -> bool:
    """Recognize the process that holds a user's namespace. Their Podman fails once it has been killed."""
    words = read_start(f"/proc/{pid}/cmdline", 256).split(b"\0")
    named = words[1:2] == [b"-P"] and words[0].endswith(b"catatonit")
    return (named or read_start(f"/proc/{pid}/comm", 32) == b"podman pause\n") and not _has_own_root(pid)


def _limit_options(command: Command) -> Iterator[bytes]:
    """Name the limits that Podman would otherwise replace with its own."""
    for name, number in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        soft, hard = get_limit(number)
        if name == "nproc":  # Podman lowers its own to this, and cannot raise it again
            hard = min(hard, int(read_start("/proc/sys/kernel/pid_max", 32) or hard))
        yield b"--ulimit=%s=%d:%d" % (name.encode(), min(dict(command.limits).get(name, soft), hard), hard)
