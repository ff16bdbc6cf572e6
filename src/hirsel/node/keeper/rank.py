"""This module holds the keeper's record of one running rank."""

from __future__ import annotations

import math
import os
import resource
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hirsel.model.messages import Start
from hirsel.model.records import Exit, Progress, StopRequest
from hirsel.node.keeper.cgroups import Cgroup
from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.processes import send_signal
from hirsel.node.keeper.savers import SaveInProgress
from hirsel.node.keeper.server_ports import ServerPort
from hirsel.node.keeper.stdin import Stdin
from hirsel.node.launch.protocol import RankSetup

if TYPE_CHECKING:
    from hirsel.node.keeper.results_file import ResultsFile


class Leader(NamedTuple):
    """This is a rank's first process, with what its driver needs in order to find the others."""

    pid: int
    birth: int
    mark: int
    cgroup: Cgroup | None
    savers_lock: str | None = None
    """A rank in a container has its own, since its pids may be those of another container."""


class Status(NamedTuple):
    at: float
    wait_status: int
    usage: resource.struct_rusage


@dataclass(slots=True, eq=False)
class Rank:
    """A rank is one process of an attempt with its descendants, from its start until the last has gone."""

    key: tuple[int, int]
    """This is its ticket and its number."""
    start: Start
    leader: Leader
    began: float
    output: RankOutput
    time_limit: float | None
    grace: float
    stdin: Stdin | None = None
    status: Status | None = None
    """This is set once its first process has been reaped. Others may live on."""
    halt: StopRequest | None = None
    kill_at: float = math.inf
    """This is finite once it has had SIGTERM."""
    save: SaveInProgress | None = None
    """This is set while some of its processes are spared SIGTERM, so that others can save."""
    signal_pid: int | None = None
    """This is its first process within a container, if the runtime would not pass a signal on."""
    signalled: bool = False
    """The signal of `--signal` has been sent."""
    frozen_at: float | None = None
    frozen_for: float = 0.0
    settles_at: float = 0.0
    """Its end is not reported before this."""
    program: bytes = b""
    cores: tuple[int, ...] = ()
    port: ServerPort | None = None
    aborted_at: float | None = None
    abort_status: int | None = None
    """It counts in place of the exit status, as the rank may be stopped before it can exit."""
    warning: str | None = None
    progress_file: bytes | None = None
    progress: Progress | None = None
    advanced_at: float = 0.0
    results_file: bytes = b""
    results: ResultsFile | None = None
    """This is set once it has made that file."""
    setup: RankSetup = field(default_factory=lambda: RankSetup({}))
    step_tasks: set[int] = field(default_factory=set)
    """These are the pids of the tasks of steps that run within it."""
    step_gpu_oom: str | None = None
    """In these words one of them failed for lack of GPU memory."""

    def signal_steps(self, number: int) -> None:
        send_signal(self.step_tasks, number)

    @property
    def times_out_at(self) -> float:
        if self.time_limit is None or self.kill_at < math.inf or self.frozen_at is not None:
            return math.inf
        return self.began + self.frozen_for + self.time_limit

    @property
    def signal_at(self) -> float:
        """Say when its first process is due the signal of `--signal`."""
        if self.start.signal is None or self.signalled or self.status:
            return math.inf
        return self.times_out_at - self.start.signal[1]

    def retime(self, time_limit: float | None, grace: float, now: float) -> None:
        """Change the limits. One that is moved far enough gets its own signal, even if one was sent."""
        self.time_limit, self.grace = time_limit, grace
        if self.start.signal and self.frozen_at is None and self.times_out_at - self.start.signal[1] > now:
            self.signalled = False

    @property
    def next_deadline(self) -> float:
        waits = self.settles_at or math.inf, self.save.look_at if self.save else math.inf
        return min(self.times_out_at, self.signal_at, self.kill_at, *waits)

    def exit(self) -> Exit:
        assert self.status is not None
        code, usage = os.waitstatus_to_exitcode(self.status.wait_status), self.status.usage
        code = code if self.abort_status is None else self.abort_status
        # Linux counts the keeper's own pages towards a child's peak, so a smaller one is unknown.
        measured = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.1
        oom = self.leader.cgroup.oom if self.leader.cgroup else None
        return Exit(
            at=self.aborted_at or self.status.at,
            code=code if code >= 0 else 128 - code,
            signal=-code if code < 0 else None,
            halt=None if self.aborted_at and self.halt and self.halt.cause == "peer" else self.halt,
            aborted=self.aborted_at is not None,
            warning=self.warning,
            progress=self.progress,
            last_lines=self.output.last_lines() if code else b"",
            gpu_oom=(self.step_gpu_oom or self.output.out_of_gpu_memory()) if self.start.auto_share else None,
            log_sizes=self.output.sizes if self.output.closed else None,
            unwritten=self.output.unwritten,
            cpu_seconds=round(usage.ru_utime + usage.ru_stime, 3),
            peak_ram_bytes=(oom and oom.peak_at_limit) or (usage.ru_maxrss * 1024 if measured else None),
            oom_kills=oom.kills if oom else None,
            at_memory_max=bool(oom and oom.peak_at_limit),
        )
