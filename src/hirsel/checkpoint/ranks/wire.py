"""The least that checkpoints need of MPI or gloo. All else is built on it, in `channel`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

Messages = Sequence[tuple[int, memoryview]]
"""Pairs of a rank and writable bytes. Both ends know a message's length, which is never 0."""

ROLL_CALL_SECONDS = 3.0


class Silence(Exception):
    """A transfer did not finish: its time ran out, a connection broke, or another rank gave up."""


class Wire(ABC):
    """A private line between ranks. One thread uses it at a time."""

    rank: int
    size: int
    allows_threads = True

    @abstractmethod
    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        """Do all of these at once, without burning a core, or raise `Silence`."""

    @abstractmethod
    def roll_call(self) -> set[int] | None:
        """After a `Silence`, make the waiting ranks give up too. Returns those that did, if it can tell."""

    @abstractmethod
    def close(self, abruptly: bool) -> None:
        """`abruptly` makes the ranks that wait for this one give up. Never waits for them."""


class Alone(Wire):
    rank, size = 0, 1

    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        assert not sends and not receives

    def roll_call(self) -> set[int]:
        return {0}

    def close(self, abruptly: bool) -> None:
        pass
