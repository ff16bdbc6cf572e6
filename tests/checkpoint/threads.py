"""Ranks as threads of the test, for the tests that need hundreds of runs. Others use real MPI and gloo."""

import collections
import queue
import threading
import time

from hirsel.checkpoint import Checkpointer
from hirsel.checkpoint.ranks.wire import TransferFailed, Wire


class _Line:
    def __init__(self, size):
        self.queues = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}
        self.present, self.alarm = set(), threading.Event()


class ThreadWire(Wire):
    def __init__(self, line, rank, size):
        self._line, self.rank, self.size = line, rank, size

    def transfer(self, sends, receives, timeout):
        """A send waits for its receiver, as MPI's and gloo's may, so that a protocol's deadlocks show."""
        deadline, receipts = time.monotonic() + timeout, []
        for rank, data in sends:
            receipts.append(queue.SimpleQueue())
            self._line.queues[self.rank, rank].put((bytes(data), receipts[-1]))
        for rank, into in receives:
            into[:], receipt = self._take(self._line.queues[rank, self.rank], deadline)
            receipt.put(None)
        for receipt in receipts:
            self._take(receipt, deadline)

    def _take(self, source, deadline):
        while True:
            try:
                return source.get(timeout=0.2)
            except queue.Empty:
                if time.monotonic() > deadline or self._line.alarm.is_set():
                    raise TransferFailed from None

    def roll_call(self):
        self._line.alarm.set()
        return

    def close(self, abruptly):
        if abruptly:
            self._line.alarm.set()


class Comm:
    def __init__(self, lines, rank, size):
        self._lines, self._made, self.rank, self.size = lines, 0, rank, size

    def new_wire(self, timeout):
        self._made += 1
        return ThreadWire(self._lines.setdefault(self._made, _Line(self.size)), self.rank, self.size)


def outcomes(size, function):
    """What `function(comm)` returned or raised on each rank."""
    lines, results = {}, collections.defaultdict(lambda: AssertionError("this rank hangs"))

    def run(rank):
        try:
            results[rank] = function(Comm(lines, rank, size))
        except BaseException as error:
            results[rank] = error

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + 100
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [results[rank] for rank in range(size)]


def on_ranks(size, function):
    results = outcomes(size, function)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: type(error).__name__ == "RankLost")
    return results


def error_on_ranks(size, kind, function):
    """The message, which must be the same on every rank."""
    results = outcomes(size, function)
    assert [type(result) for result in results] == [kind] * size, results
    assert len({str(result) for result in results}) == 1, results
    return str(results[0])


def save(state, path, step=1, comm=False, **options):
    with Checkpointer(state, path, comm=comm, **options) as checkpoints:
        checkpoints.save(step)
        assert checkpoints.wait()


def resume(state, path, comm=False, **options):
    with Checkpointer(state, path, comm=comm, **options) as checkpoints:
        return checkpoints.maybe_resume()
