"""This module carries the library's messages over gloo."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter, deque
from datetime import timedelta
from typing import Any

from hirsel.checkpoint.errors import RankLost
from hirsel.checkpoint.ranks.wire import ROLL_CALL_SECONDS, Messages, TransferFailed, Wire
from hirsel.checkpoint.state.torch_internals import store_of

_DATA, _NEVER_SENT = 1, 2
_made: Counter[tuple[int, ...]] = Counter()
_retired: deque[Any] = deque(maxlen=4)
"""Gloo resets its sockets when a group is freed, which could lose a last message still on its way."""


class GlooWire(Wire):
    """This wire has a gloo group of its own, whichever backend the program's process group has."""

    def __init__(self, group: Any, timeout: float) -> None:
        self._torch: Any = sys.modules["torch"]
        dist = self._torch.distributed
        self.rank, self.size = group.rank(), group.size()
        # `new_group` would need every rank of the world, and would renumber the program's later groups.
        ranks = tuple(dist.get_process_group_ranks(group))
        _made[ranks] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives the ranks
        self._store = dist.PrefixStore(f"hirsel/{restarts}/{_made[ranks]}", store_of(group))
        try:
            self._group = dist.ProcessGroupGloo(self._store, self.rank, self.size, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise RankLost(f"the ranks could not all connect to make their Checkpointer: {error}") from error

    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            works = [self._group.recv(self._tensors(data), rank, _DATA) for rank, data in receives]
            works += [self._group.send(self._tensors(data), rank, _DATA) for rank, data in sends]
            for work in works:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            raise TransferFailed from error

    def _tensors(self, data: memoryview) -> list[Any]:
        return [self._torch.frombuffer(data, dtype=self._torch.uint8)]

    def roll_call(self) -> set[int] | None:
        self._hang_up()
        present, deadline = {self.rank}, time.monotonic() + ROLL_CALL_SECONDS
        try:
            self._store.set(f"present/{self.rank}", "")
            while len(present) < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                absent = set(range(self.size)) - present
                present |= {rank for rank in absent if self._store.check([f"present/{rank}"])}
        except RuntimeError:  # the store went with its rank
            return present if len(present) > 1 else None
        return present

    def _hang_up(self) -> None:
        """Close all of the group's connections by letting a wait time out, which is gloo's only way."""
        for rank in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                nothing = self._tensors(memoryview(bytearray(1)))
                self._group.recv(nothing, rank, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def close(self, abruptly: bool) -> None:
        if abruptly:
            self._hang_up()
        _retired.append(self._group)
        self._group = self._store = None
