"""This module holds the threads that open and write output files, so that the keeper's loop never waits.

They have a table of descriptors of their own. Otherwise each new rank would inherit the open files of all
the others, and closing one waits for its disk on NFS and FUSE. So a descriptor that one of these threads
opens means nothing to the loop, and one that the loop opens later means nothing to them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable

from hirsel.node.keeper.poller import Poller

_CLONE_FILES = 0x400
_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE = 436, 2
_MOST_IDLE = 8


class FileThreads:
    """This pool always keeps a thread free, so that work which hangs holds up no other."""

    def __init__(self, poller: Poller) -> None:
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._results: deque[Callable[[], None]] = deque()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._lock, self._idle = threading.Lock(), 1
        poller.set(self._wakeup, self._deliver)
        ready = threading.Event()
        threading.Thread(target=self._serve_first, args=(ready,), daemon=True).start()
        ready.wait()

    def run(self, work: Callable[[], None]) -> None:
        self._work.put(work)

    def tell_loop(self, call: Callable[[], None]) -> None:
        """Have the keeper's loop make this call."""
        self._results.append(call)
        os.eventfd_write(self._wakeup, 1)

    def _deliver(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        while self._results:
            self._results.popleft()()

    def _serve_first(self, ready: threading.Event) -> None:
        """Set up what every later thread inherits, since each is started by one of the pool's own."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        libc, last = ctypes.CDLL(None), ctypes.c_uint(2**32 - 1)
        if libc.unshare(_CLONE_FILES):  # containers forbid that call, and Linux before 5.9 lacks this one
            libc.syscall(_CLOSE_RANGE, last, last, _CLOSE_RANGE_UNSHARE)
        ready.set()
        self._serve()

    def _serve(self) -> None:
        while True:
            work = self._work.get()
            with self._lock:
                self._idle -= 1
                if not self._idle:
                    with contextlib.suppress(RuntimeError):  # the user may have no more processes
                        threading.Thread(target=self._serve, daemon=True).start()
                        self._idle += 1
            try:
                work()
            except Exception:
                with contextlib.suppress(OSError):
                    traceback.print_exc()
            del work
            with self._lock:
                if self._idle >= _MOST_IDLE:
                    return
                self._idle += 1
