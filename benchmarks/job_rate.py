"""Jobs that do nothing, two at a time, beside HyperQueue and a bare loop of `posix_spawn`.

Both runners are driven through their Python APIs, once they are warm. The pool stores every job durably, and
the peers store nothing. A rate runs from the first submission to the last job's exit, and for a peer only
to the making of its log file.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench import NO_TARGET, at_least, compare, interleave, main, size, within
from job_rate_peers import AT_ONCE, CLOCK, hyperqueue, spawn_rate
from pools import array_rate, client, fresh_home, hirsel, printed_time, separate_rate

TASKS, JOBS, STARTS = size(5000, 200), size(1000, 50), size(15, 3)


@contextlib.contextmanager
def warm_pool() -> Iterator[Path]:
    with fresh_home() as folder:
        hirsel("up", "--cpus", str(AT_ONCE))
        hirsel("run", "true")
        yield folder


def array() -> None:
    with hyperqueue() as peer, warm_pool() as folder:
        theirs, ours, bare = interleave(
            3,
            lambda: peer.array_rate(TASKS),
            lambda: array_rate(folder, TASKS),
            lambda: spawn_rate(TASKS),
        )
    measure = f"An array of {TASKS:,} `true` jobs, two at a time"
    compare(measure, ours, "HyperQueue", theirs, " a second", at_least(3))
    compare(measure, ours, "A bare `posix_spawn` loop", bare, " a second", at_least(0.75))


def separate() -> None:
    with hyperqueue() as peer, warm_pool() as folder:
        ours, theirs = interleave(3, lambda: separate_rate(folder, JOBS), lambda: peer.separate_rate(JOBS))
    measure = f"{JOBS:,} separate jobs through the Python API"
    compare(measure, ours, "HyperQueue", theirs, " a second", NO_TARGET)


def start() -> None:
    """Each job finds its runner idle. A round is the median of a few."""
    with hyperqueue() as peer, warm_pool() as folder, client(folder) as pool:

        def our_start() -> float:
            began = time.time()
            return (printed_time(pool.submit(CLOCK)) - began) * 1000

        ours, theirs = interleave(
            5,
            lambda: median(our_start() for _ in range(STARTS)),
            lambda: median(peer.start_ms() for _ in range(STARTS)),
        )
    compare("Submit to start, by the job's own clock", ours, "HyperQueue", theirs, " ms", within(1))


if __name__ == "__main__":
    main(array, separate, start)
