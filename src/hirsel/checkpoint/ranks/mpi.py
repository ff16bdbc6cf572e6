"""This module carries the library's messages over MPI."""

from __future__ import annotations

import importlib
import os
import sys
import time
from typing import Any

from hirsel.checkpoint.errors import RankLost
from hirsel.checkpoint.ranks.wire import ROLL_CALL_SECONDS, Messages, TransferFailed, Wire
from hirsel.model.units import format_duration

_DATA, _LEAVING, _PRESENT = 1, 2, 3
_SPIN_SECONDS, _LONGEST_SLEEP = 0.0003, 0.005
_GRACE_SECONDS = 1.0
"""A rank may leave just after its last message, which must still get through."""

_abandoned: list[Any] = []
"""These requests never finished. They are kept because MPI may yet write to their buffers."""


class MpiWire(Wire):
    """This wire uses a duplicate of an mpi4py communicator. It polls and sleeps, since MPI's waits spin."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi: Any = sys.modules["mpi4py.MPI"]
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.allows_threads = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self._broken = False
        self._comm, request = comm.Idup()
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                _abort_at_exit()
                raise RankLost(f"not every rank made its Checkpointer within {format_duration(timeout)}")
            time.sleep(0.0005)

    def transfer(self, sends: Messages, receives: Messages, timeout: float) -> None:
        comm, byte = self._comm, self._mpi.BYTE
        requests = []
        try:
            requests += [comm.Irecv([data, byte], rank, _DATA) for rank, data in receives]
            requests += [comm.Isend([data, byte], rank, _DATA) for rank, data in sends]
            self._wait(requests, timeout)
        except BaseException as error:
            self._broken = True
            _abandoned.append((requests, sends, receives))
            if isinstance(error, self._mpi.Exception):
                raise TransferFailed from error
            raise

    def _wait(self, requests: list[Any], timeout: float) -> None:
        began, anyone = time.monotonic(), self._mpi.ANY_SOURCE
        while not self._mpi.Request.Testall(requests):
            waited = time.monotonic() - began
            if waited < _SPIN_SECONDS:
                os.sched_yield()
                continue
            if waited > timeout or self._comm.Iprobe(anyone, _PRESENT):
                raise TransferFailed
            if self._comm.Iprobe(anyone, _LEAVING):
                timeout = min(timeout, waited + _GRACE_SECONDS)
            time.sleep(min(waited / 16, _LONGEST_SLEEP))

    def roll_call(self) -> set[int] | None:
        _abort_at_exit()
        present, deadline = {self.rank}, time.monotonic() + ROLL_CALL_SECONDS
        try:
            self._notify_all(_PRESENT)
            while len(present) < self.size and time.monotonic() < deadline:
                present |= {
                    r for r in range(self.size) if r not in present and self._comm.Iprobe(r, _PRESENT)
                }
                time.sleep(0.01)
        except self._mpi.Exception:
            return None
        return present

    def _notify_all(self, tag: int) -> None:
        others = (rank for rank in range(self.size) if rank != self.rank)
        _abandoned.append([self._comm.Isend([b"", self._mpi.BYTE], rank, tag) for rank in others])

    def close(self, abruptly: bool) -> None:
        if self._mpi.Is_finalized():
            return
        if abruptly:
            self._notify_all(_LEAVING)
        elif not self._broken:
            self._comm.Free()


def _abort_at_exit() -> None:
    """Abort at exit, because MPI_Finalize would wait for ever for the rank that was lost."""
    importlib.import_module("mpi4py.run").set_abort_status(1)
