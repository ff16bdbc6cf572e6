"""This module allocates large buffers, and fills them on several threads."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from hirsel.checkpoint.errors import RankLost
from hirsel.model.units import MIB, format_duration

_HUGE_PAGE = 2 * MIB
_WIPE_ON_FORK = 18  # Python's mmap has no name for it
_MOST_THREADS = 4
_THREADED, _PIECE = 4 * MIB, 32 * MIB
T = TypeVar("T")


class Buffer:
    """This is page-aligned memory, which costs nothing until it is written and is freed when dropped."""

    def __init__(self, size: int) -> None:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Huge pages are several times faster to touch first. A forked data loader must not share the
        # pages, or each would be copied at the next save.
        for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK) if size >= _HUGE_PAGE else ():
            with contextlib.suppress(OSError):
                mapping.madvise(advice)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        skip = -address % _HUGE_PAGE
        self.size, self.address = size, address + skip
        self.view = memoryview(mapping)[skip : skip + size]


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of raw memory, which the caller must keep alive."""
    return memoryview((ctypes.c_char * size).from_address(address))


def in_threads(work: Callable[[T], object], items: Sequence[T], timeout: float | None, doing: str) -> None:
    """Call `work` on each item. Give up once no item has finished for `timeout` seconds."""
    queue, failures, advanced = deque(items), list[BaseException](), time.monotonic()

    def serve() -> None:
        nonlocal advanced
        while not failures:
            try:
                item = queue.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                failures.append(error)
            advanced = time.monotonic()

    count = _threads_for(len(items))
    threads = [threading.Thread(target=serve, name="hirsel-load", daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            if timeout is not None and time.monotonic() > advanced + timeout:
                queue.clear()
                raise RankLost(f"{doing} has been stalled for {format_duration(timeout)}")
            thread.join(0.1)
    if failures:
        raise failures[0]


def copy_all(moves: Iterable[tuple[int, int, int]], owners: object) -> None:
    """Copy each (target, source, size) on threads, since one core cannot use all of memory's bandwidth.

    `owners` keep that memory alive for the other threads, should this one be interrupted.
    """
    move, queue = ctypes.memmove, deque[tuple[int, int, int]]()
    for to, start, size in moves:
        if size < _THREADED:
            move(to, start, size)
        else:
            queue += ((to + at, start + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE))

    def serve(_: object) -> None:
        with contextlib.suppress(IndexError):
            while True:
                move(*queue.popleft())

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start once the program is exiting
            for _ in range(_threads_for(len(queue)) - 1):
                (helper := threading.Thread(target=serve, args=(owners,), name="hirsel-copy")).start()
                helpers.append(helper)
        serve(owners)
    finally:
        queue.clear()
        for helper in helpers:
            helper.join()


def _threads_for(items: int) -> int:
    return min(items, len(os.sched_getaffinity(0)), _MOST_THREADS)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector.

    Thousands of short-lived objects would set off a full collection, which costs more than the copy.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
