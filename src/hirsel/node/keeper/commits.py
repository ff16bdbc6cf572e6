"""This module reads the commit of a job's folder as its tasks are about to start, off the keeper's loop."""

from __future__ import annotations

from hirsel.home.git_head import commit_of
from hirsel.model.jobs.spec import Command
from hirsel.node.keeper.output.threads import FileThreads
from hirsel.node.launch.protocol import clock

_TIMEOUT = 2.0
"""A task starts with no record of its commit, rather than wait longer than this for a slow disk."""


class CommitReading:
    """This is one reading. The tasks that wait for it all start within a moment of it."""

    def __init__(self, commit: str | None = None, over_at: float = 0.0) -> None:
        self.commit, self.over_at = commit, over_at

    @property
    def pending(self) -> bool:
        return bool(self.over_at) and clock() < self.over_at


class Commits:
    """This begins readings. Orders that arrive together share one for each folder."""

    def __init__(self, threads: FileThreads) -> None:
        self._threads = threads
        self._begun: dict[bytes, CommitReading] = {}

    def read(self, command: Command) -> CommitReading:
        if command.snapshot or command.commit is None:
            return CommitReading(command.commit or None)
        if (folder := command.cwd) not in self._begun:
            reading = self._begun[folder] = CommitReading(over_at=clock() + _TIMEOUT)

            def work() -> None:
                reading.commit, reading.over_at = commit_of(folder), 0.0
                self._threads.tell_loop(lambda: None)

            self._threads.run(work)
        return self._begun[folder]

    def step(self) -> None:
        self._begun.clear()
