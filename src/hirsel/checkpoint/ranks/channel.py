"""This module holds the collective operations. No wait is endless, and a failure names the ranks at fault."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hirsel.checkpoint import errors
from hirsel.checkpoint.errors import CheckpointError, RankLost, cause, some
from hirsel.checkpoint.ranks.wire import ROLL_CALL_SECONDS, Messages, TransferFailed, Wire
from hirsel.model.units import GIB, format_duration

_VOTE_LENGTH = 12
_LONGEST_MESSAGE = GIB  # MPI counts bytes in 32 bits
# When ranks fail in different ways, the later in this list is raised. After the first two, a run goes on.
_BY_SEVERITY = (
    errors.Damaged,
    errors.SaveFailed,
    CheckpointError,
    errors.Unstorable,
    errors.Mismatch,
    errors.NewerFormat,
    errors.FolderInUse,
    errors.Superseded,
    RankLost,
)


class Channel:
    """A channel builds collective operations on a `Wire`.

    Every rank must make the same calls in the same order, except for `transfer` and `swap`.
    """

    def __init__(self, wire: Wire, timeout: float) -> None:
        self._wire, self.timeout = wire, timeout
        self.rank, self.size = wire.rank, wire.size
        self.stall_limit = timeout + 2 * ROLL_CALL_SECONDS * (self.size > 1)
        """This limits the rank's own work. The others time out sooner, so they find it absent and name it."""
        self.allows_threads = wire.allows_threads
        self.doing = "starting"
        self.idle_since: float | None = time.monotonic()
        """This is when the last wait for other ranks ended, or `None` during one."""
        self._failure: str | None = None
        self._closed = False

    def transfer(self, sends: Messages, receives: Messages) -> None:
        if self._failure:
            raise RankLost(self._failure)
        began, self.idle_since = time.monotonic(), None
        try:
            self._wire.transfer(_chunked(sends), _chunked(receives), self.timeout)
        except TransferFailed as error:
            self._failure = self._describe_failure(
                time.monotonic() - began, [rank for rank, _ in (*receives, *sends)]
            )
            raise RankLost(self._failure) from error.__cause__
        finally:
            self.idle_since = time.monotonic()

    def _describe_failure(self, waited: float, partners: list[int]) -> str:
        present = self._wire.roll_call()
        absent = sorted(set(partners) if present is None else set(range(self.size)) - present)
        if not absent:
            return f"the ranks gave up waiting for each other while {self.doing}"
        if present is None:
            who = f"rank {some([str(rank) for rank in absent], 8)}, or a rank that it waited for,"
        else:
            who = f"rank{'s' * (len(absent) > 1)} {some([str(rank) for rank in absent], 8)}"
        return (
            f"{who} did not answer while {self.doing}; rank {self.rank} waited {format_duration(waited)}, "
            f"and the timeout is {format_duration(self.timeout)}"
        )

    def maximum(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """All-reduce to the elementwise maximum, in log2(size) rounds. The arrays must be equally long."""
        ours, theirs, distance = values.copy(), np.empty_like(values), 1
        while distance < self.size and len(values):
            self.transfer(
                [((self.rank + distance) % self.size, ours.data.cast("B"))],
                [((self.rank - distance) % self.size, theirs.data.cast("B"))],
            )
            np.maximum(ours, theirs, out=ours)
            distance *= 2
        return ours

    def alike(self, numbers: Sequence[int]) -> NDArray[np.bool_]:
        """Say for each number whether every rank has the same. The lists must be equally long."""
        ours = np.array(numbers, np.int64)
        highest, lowest = self.maximum(np.concatenate([ours, -ours])).reshape(2, len(ours))
        return np.equal(highest, -lowest)

    def vote(self, doing: str, *values: int) -> Sequence[int]:
        """Return each value's maximum over the ranks.

        All votes have one length, so ranks that are out of step can tell.
        """
        self.doing = doing
        if self.size == 1:
            return values
        mark = zlib.crc32(doing.encode())
        ballot = np.zeros(_VOTE_LENGTH, np.int64)
        ballot[: 2 + len(values)] = (mark, -mark, *values)
        highest, lowest, *results = self.maximum(ballot).tolist()
        if highest != -lowest:
            raise CheckpointError(
                f"rank {self.rank} is {doing}, and another rank is not: every rank must make the same calls "
                "to its Checkpointer, at the same steps"
            )
        return tuple(results[: len(values)])

    def swap(self, data: bytes, to: int | None, source: int | None) -> bytes:
        """Send to one rank, while receiving a message of unknown length from another."""

        def exchange(outgoing: bytes, length: int) -> bytes:
            incoming = bytearray(length)
            self.transfer(
                [] if to is None else [(to, memoryview(bytearray(outgoing)))],
                [] if source is None else [(source, memoryview(incoming))],
            )
            return bytes(incoming)

        return exchange(data, int.from_bytes(exchange(len(data).to_bytes(8), 8)))

    def broadcast(self, data: bytes, root: int = 0) -> bytes:
        place, distance = (self.rank - root) % self.size, 1
        while distance < self.size:
            if place < distance and place + distance < self.size:
                self.swap(data, (self.rank + distance) % self.size, None)
            elif distance <= place < 2 * distance:
                data = self.swap(b"", None, (self.rank - distance) % self.size)
            distance *= 2
        return data

    def gather(self, data: bytes) -> list[bytes]:
        """Return every rank's message on rank 0, and an empty list elsewhere."""
        if self.rank:
            self.swap(data, 0, None)
            return []
        return [data, *(self.swap(b"", None, rank) for rank in range(1, self.size))]

    def scatter(self, messages: Sequence[bytes]) -> bytes:
        """Return this rank's message, of those that rank 0 passes."""
        if self.rank:
            return self.swap(b"", None, 0)
        for rank in range(1, self.size):
            self.swap(messages[rank], rank, None)
        return messages[0]

    def first(self, doing: str, data: bytes | None, weight: int = 0) -> tuple[int, bytes] | None:
        """Broadcast from the lowest rank that has data of the greatest weight.

        Return that rank and its data, or `None` if no rank has any.
        """
        (best,) = self.vote(doing, -1 if data is None else (weight + 1) * self.size - 1 - self.rank)
        if best < 0:
            return None
        rank = self.size - 1 - best % self.size
        return rank, self.broadcast(data or b"", rank)

    @contextlib.contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """If the body fails on any rank, all raise the same error. The body must not use the channel."""
        failure, words, severity = None, None, 0
        try:
            yield
        except Exception as error:
            failure, known = error, type(error) in _BY_SEVERITY
            severity = _BY_SEVERITY.index(type(error) if known else CheckpointError)
            text = cause(error) if isinstance(error, CheckpointError) else f"{cause(error)}, while {doing}"
            words = bytes([severity]) + text.encode(errors="backslashreplace")
        if received := self.first(doing, words, severity):
            rank, words = received
            kind = _BY_SEVERITY[words[0]]
            where = f" (on rank {rank})" if self.size > 1 and kind is not RankLost else ""
            origin = failure.__cause__ if isinstance(failure, CheckpointError) else failure
            raise kind(words[1:].decode() + where) from origin

    def close(self, abruptly: bool = False) -> None:
        if not self._closed:
            self._closed, self._failure = True, self._failure or "the Checkpointer is closed"
            self._wire.close(abruptly)


def _chunked(messages: Messages) -> Messages:
    return [
        (rank, data[first : first + _LONGEST_MESSAGE])
        for rank, data in messages
        for first in range(0, len(data), _LONGEST_MESSAGE)
    ]
