"""This module closes the clusters and executors that a program leaves open."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (its hook must come first, so that it runs last)
import os
import threading
from collections.abc import Callable

closers: dict[object, Callable[[], None]] = {}
"""This maps each open cluster or executor to the function that closes it. The latest is closed first."""


def _close_all() -> None:
    while closers:
        closers.popitem()[1]()


# This is how `concurrent.futures` finishes its own calls. By the time of `atexit`, the thread pools that
# Dask needs take no more work.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
# A forked child has none of the threads that would answer, and `multiprocessing` runs that hook there too.
os.register_at_fork(after_in_child=closers.clear)
