"""This is the small interface that checkpoints need of MPI or gloo. `channel` builds all else on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

Messages = Sequence[tuple[int, memoryview]]
"""Each is a rank and writable bytes. Both ends know a message's length, which is never 0."""

ROLL_CALL_SECONDS = 3.0


class TransferFailed(Exception):
    """A transfer did not finish: its time ran out, a connection broke, or another rank gave up."""


class Wire(ABC):
    """A wire is a private point-to-point transport between ranks. One thread uses it at a time."""

    rank: int
    size: int
    allows_threads = True

    @abstractmethod
    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        """Do all of these at once, without burning a core, or raise `TransferFailed`."""

    @abstractmethod
    def roll_call(self) -> set[int] | None:
        """After a failed transfer, make the waiting ranks give up too. Return those that did, if known."""

    @abstractmethod
    def close(self, abruptly: bool) -> None:
        """Close without waiting for any rank. `abruptly` makes those that wait for this one give up."""


class SingleRankWire(Wire):
    """This is the wire of a single rank, which has nothing to send."""

    rank, size = 0, 1

    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        assert not sends and not receives

    def roll_call(self) -> set[int]:
        return {0}

    def close(self, abruptly: bool) -> None:
        pass
