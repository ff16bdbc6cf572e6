"""This module is the interface through which the keeper handles a rank's processes.

The keeper decides what runs and when it must stop. A driver knows how that is done: `ProcessDriver` for plain
processes, and `ContainerDriver` around it for a job with an image.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hirsel.model.jobs.spec import Command
from hirsel.node.keeper.joining import Joiner
from hirsel.node.keeper.rank import Leader, Rank
from hirsel.node.keeper.sessions import Redirections
from hirsel.node.launch.protocol import RankSetup


class Execution(NamedTuple):
    """This is all that a driver is told in order to start one rank."""

    program: bytes
    argv: list[bytes]
    command: Command
    setup: RankSetup
    redirections: Redirections
    cores: tuple[int, ...]
    mark: int
    """No other rank of this keeper has this number."""


class Driver(Protocol):
    """A driver finds, starts, lists and signals ranks' processes. It never waits for one to end."""

    def find(self, name: bytes, command: Command, env: dict[bytes, bytes]) -> bytes:
        """Enter the job's folder and return the path of its program, or raise `CannotStart`."""

    def start(self, execution: Execution) -> Leader:
        """Start a child of the keeper, whose exit status is the rank's, or raise `CannotStart`."""

    def join(self, rank: Rank, joiner: Joiner, running: Sequence[Rank]) -> int:
        """Start a child of the keeper as one more process of a running rank, or raise `CannotStart`."""

    def processes(self, ranks: Sequence[Rank], running: Sequence[Rank]) -> dict[Rank, set[int]]:
        """List the pids of each of `ranks`. One call may cost as much as all of `running`, so ask in bulk."""

    def identify(self, pids: Sequence[int], running: Sequence[Rank]) -> dict[int, tuple[int, int]]:
        """Return the ticket and rank of each pid that belongs to one."""

    def signal(self, rank: Rank, pids: set[int], number: int) -> None:
        """Send a signal to these processes of the rank."""

    def release(self, rank: Rank) -> None:
        """Remove what was made for a rank whose last process has gone."""
