"""This module says where each rank's output goes, and follows it until the last byte is written."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial

from hirsel.home.layout import Home
from hirsel.home.log_segments import LogPaths
from hirsel.home.logs import chosen_log, own_log
from hirsel.model import messages as m
from hirsel.model.jobs.folders import job_folder
from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper import batch
from hirsel.node.keeper.output.log_writer import LogWriter, Room
from hirsel.node.keeper.output.pipes import Pipes
from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.output.threads import FileThreads
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.programs import CannotStart, shown
from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.protocol import Launch, clock

_FIRST_LOOK = 0.01
"""A prefilled task is likely to have ended by now, and its pipes are then read once and never polled."""
_STOPPED_WAIT = 3.0
"""The end of a rank that was stopped is reported after this long, even if its output is still unwritten."""
_STANDARD_STREAMS = {
    b"/dev/stdout": 0,
    b"/dev/fd/1": 0,
    b"/proc/self/fd/1": 0,
    b"/dev/stderr": 1,
    b"/dev/fd/2": 1,
    b"/proc/self/fd/2": 1,
}
"""These names mean the job's own log. If the keeper opened one, it would get Hirsel's."""
_OF_THE_CALLER = re.compile(rb"/dev/(stdin|tty)$|/dev/fd/|/proc/(thread-)?self/")
"""These would be the keeper's descriptors, such as its journal or another rank's pipe."""


class Outputs:
    """This class makes each rank's `RankOutput`, and holds an ended rank until its output is stored."""

    def __init__(self, home: Home, poller: Poller, report: Callable[[m.Warned], None]) -> None:
        self._logs, self._pipes, self._report = home.logs, Pipes(poller), report
        self.threads, self._room = FileThreads(poller), Room(home.logs)
        self._unwatched: list[RankOutput] = []
        self.ending: dict[Rank, float] = {}
        """This holds each rank that has ended and has output to write, with when to stop waiting for that."""
        self._overtaken: dict[Rank, float] = {}
        """This holds those of them that the next task has not waited for, with when it is to after all."""
        self._halts: dict[Rank, StopRequest] = {}
        self._late: list[RankOutput] = []

    @property
    def writing(self) -> bool:
        """Say whether output is still being written for a rank that has ended."""
        self._late = [output for output in self._late if not output.closed]
        return bool(self._late or self.ending)

    def holding(self) -> Iterator[Rank]:
        """Yield the ended ranks on whose allocations nothing may start yet."""
        return (rank for rank in self.ending if rank not in self._overtaken)

    def open(
        self, launch: Launch, task: m.TaskOrder, number: int, first: list[Callable[[], None]]
    ) -> RankOutput:
        """Make a rank's output. The calls `first` may wait for a disk, and may raise its `failure`."""
        start = launch.start
        assert start.command is not None

        chosen, tag = _chosen_files(launch, task, number), start.command.tag

        def paths() -> LogPaths:
            index = task.index if start.array else None
            return own_log(self._logs, job_folder(start.job, tag), index, task.attempt, number)

        def new_log() -> LogWriter:
            return LogWriter(paths(), self._room, launch.max_log, start.attached, start.array)

        output = RankOutput(self.threads, self._pipes, chosen, new_log, partial(self._warn, task.ticket))
        if start.auto_share:
            output.keep_for_search()
        # Output that somebody waits for must not be found unwritable only once the job has run.
        if start.attached and not start.ahead and not all(chosen):
            first = [self._check_logs, *first]
        if start.command.batch and batch.empties_its_files(start.command.batch, task):
            first = [*first, *(partial(batch.empty, path) for path in chosen if path)]
        if first or any(chosen):
            output.open(start.command.umask, paths().head, first)
        return output

    def _check_logs(self) -> None:
        if os.path.exists(self._logs) and not os.access(self._logs, os.W_OK | os.X_OK):
            raise CannotStart(126, f"cannot write its log in {self._logs}")

    def watch_soon(self, output: RankOutput) -> None:
        """Watch the pipes of a prefilled task, unless it ends first."""
        output.watch_at = clock() + _FIRST_LOOK
        self._unwatched.append(output)

    def finish(self, rank: Rank, followed: bool) -> None:
        """Take a rank whose last process has gone. `step` returns it once its end may be reported.

        If it is `followed` by a prefilled task, that one need not wait while the pool's own log is written.
        """
        if followed and not any(rank.output.chosen_logs):
            rank.output.wakes_loop = False
            self._overtaken[rank] = clock() + _FIRST_LOOK
        if rank.output in self._unwatched:
            self._unwatched.remove(rank.output)
        rank.output.finish()
        limit = math.inf if rank.time_limit is None else rank.began + rank.frozen_for + rank.time_limit
        self.ending[rank] = (clock() if rank.halt else max(clock(), limit)) + _STOPPED_WAIT

    def give_up(self, ticket: int | None, halt: StopRequest) -> None:
        """Wait only a little longer for the output of this attempt's ranks, or with `None` of all."""
        for rank, deadline in self.ending.items():
            if ticket in (None, rank.key[0]):
                self.ending[rank] = min(deadline, clock() + _STOPPED_WAIT)
                self._halts.setdefault(rank, halt)

    def next_deadline(self) -> float:
        soonest = self._unwatched[0].watch_at if self._unwatched else math.inf
        return min(soonest, *self.ending.values(), *self._overtaken.values()) if self.ending else soonest

    def step(self) -> list[Rank]:
        now = clock()
        while self._unwatched and self._unwatched[0].watch_at <= now:
            self._unwatched.pop(0).watch()
        for rank in [rank for rank, until in self._overtaken.items() if rank.output.closed or until <= now]:
            rank.output.wakes_loop = True
            del self._overtaken[rank]
        done = [rank for rank, deadline in self.ending.items() if rank.output.closed or deadline <= now]
        for rank in done:
            del self.ending[rank]
            halt = self._halts.pop(rank, None)
            if not rank.output.closed:  # so it must not count as having succeeded
                limit = format_duration(rank.time_limit or 0)
                rank.halt = rank.halt or halt or StopRequest("time", f"it reached its time limit of {limit}")
                self._late.append(rank.output)
                self._warn(rank.key[0], "the last of its output was not yet written when it ended")
        return done

    def _warn(self, ticket: int, text: str) -> None:
        self._report(m.Warned(ticket, text, kind="output"))


def _chosen_files(launch: Launch, task: m.TaskOrder, number: int) -> list[bytes | None]:
    """Return the file that the job names for each stream, or a single one if it is to get both."""
    start, command = launch.start, launch.start.command
    assert command is not None
    names = command.batch or command
    if (names.output is None and names.error is None) or (command.batch and number):
        return [None, None]
    merged = names.output is not None and names.error in (None, names.output)
    merged |= _STANDARD_STREAMS.get(names.error or b"") == 0
    values = {b"job": start.job, b"id": start.job, b"index": task.index}
    values |= {b"rank": number, b"attempt": task.attempt}
    texts = {name.encode(): value for name, value in task.parameters.items()} | {b"name": start.name.encode()}
    fields = {name: re.sub(rb"[/\0]|^\.|^$", b"_", text) for name, text in texts.items()}
    fields |= {name: b"%d" % value for name, value in values.items()}
    fields[b"node"] = launch.setups[number].env[b"HIRSEL_NODE"]

    def file_of(pattern: bytes | None) -> bytes | None:
        if not pattern or pattern in _STANDARD_STREAMS:
            return None
        if _OF_THE_CALLER.match(pattern):
            raise CannotStart(126, f"cannot write {shown(pattern)}: only its submitter has that; name a file")
        if command.batch:
            return batch.file_named(pattern, command.batch, start, task, launch.setups[number].env)
        return os.path.join(command.cwd, chosen_log(pattern, fields, start.world_size > 1))

    return [file_of(names.output)] if merged else [file_of(names.output), file_of(names.error)]
