"""This module carries one rank's output. The keeper's loop reads its pipes, and a file thread writes."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from hirsel.home.output_times import times_path
from hirsel.model.gpus.out_of_memory import SEARCHED_BYTES, out_of_gpu_memory
from hirsel.model.records import LogFile
from hirsel.model.units import MIB
from hirsel.node.keeper.output.files import OutputFile
from hirsel.node.keeper.output.log_writer import LogWriter
from hirsel.node.keeper.output.pipes import Pipes
from hirsel.node.keeper.output.threads import FileThreads
from hirsel.node.keeper.programs import shown

_PIPE, _WIDE_PIPE = 2**16, MIB
_MOST_QUEUED = 2 * MIB
"""With this much read and not yet written, the pipes are left to fill, which makes the rank wait."""
_COST_OF_A_READ = 128
_FLOOD, _BURST_GAP = 64, 0.01
"""A flood is this many reads of one stream in a row, each within that many seconds of the last."""
_LAST_BYTES, _LAST_LINES = 2048, 10
_MOST_LEFT = 16 * MIB
"""No more is drained from a pipe, since a process outside the rank may have it and write for ever."""


class RankOutput:
    """This is the way from a rank's pipes to its files, from before it starts until all is written.

    Methods whose names end in `_in_thread` run in a file thread, one at a time. All others run in the loop.
    """

    def __init__(
        self,
        threads: FileThreads,
        pipes: Pipes,
        chosen: Sequence[bytes | None],
        new_log: Callable[[], LogWriter],
        on_warning: Callable[[str], None],
    ) -> None:
        """`chosen` has each stream's `--output` file, or only one entry where both go to the same."""
        self.opened = True
        self.failure: Exception | None = None
        self.closed = False
        """All that was read has been written, and the files are closed."""
        self.wakes_loop = True
        """The loop is to be woken once `closed` is set, because it will not look by itself."""
        self.sizes: tuple[int, int] = (0, 0)
        self.unwritten: tuple[bytes, bytes] | None = None
        self._warning: str | None = None
        self.watch_at = math.inf
        self.streams = len(chosen)
        self._threads, self._pipes, self._chosen = threads, pipes, chosen
        self._new_log, self._on_warning = new_log, on_warning
        self._sources: dict[int, int] = {}
        self._read_sizes = [_PIPE, _PIPE]
        self._burst, self._burst_stream, self._burst_until = 0, 0, 0.0
        self._last, self._kept = [b"", b""], _LAST_BYTES
        self._files: list[OutputFile | None] = [None, None]
        self._log: LogWriter | None = None
        self._broken: set[int] = set()
        self._lock = threading.Lock()
        self._queue: deque[tuple[int, float, bytes]] = deque()
        self._queued = 0
        self._working = self._paused = self._ending = False

    @property
    def chosen_logs(self) -> tuple[LogFile | None, LogFile | None]:
        output, error = (LogFile(file.path, file.start) if file else None for file in self._files)
        return output, error

    def last_lines(self) -> bytes:
        """Return the end of standard error, or of standard output if there was none."""
        last = (self._last[1] or self._last[0])[-_LAST_BYTES:]
        return b"\n".join(last.split(b"\n")[-_LAST_LINES - last.endswith(b"\n") :])

    def keep_for_search(self) -> None:
        self._kept = SEARCHED_BYTES

    def out_of_gpu_memory(self) -> str:
        """Return the words in which the rank said that it ran out of GPU memory, or none."""
        return out_of_gpu_memory(b"\n".join(self._last)) or ""

    def open(self, umask: int, head: str, first: Sequence[Callable[[], None]]) -> None:
        """Have a thread make the calls `first` and open the chosen files, and then set `opened`."""
        self.opened, self._working = False, True
        self._threads.run(partial(self._open_in_thread, umask, head, first))

    def add_source(self, stream: int, descriptor: int) -> None:
        """Take over a descriptor that does not block, from which a stream is to be read."""
        self._sources[stream] = descriptor

    def watch(self) -> None:
        self.watch_at = math.inf
        for stream, descriptor in self._sources.items():
            self._pipes.set(descriptor, partial(self._on_readable, stream))

    def drain(self) -> None:
        """Read what the pipes hold, and close them."""
        for stream in list(self._sources):
            left = _MOST_LEFT
            while left > 0 and (size := self._read(stream)):
                left -= size
            self._close_source(stream)

    def add_line(self, line: bytes) -> None:
        """Put a line of the pool's own on standard error, after all that the rank wrote."""
        self.drain()
        with self._lock:
            self._queue.append((self.streams - 1, time.time(), line))
            self._queued += len(line) + _COST_OF_A_READ

    def finish(self) -> None:
        """Read what is left, now that the rank has gone or will never start, and have the files closed."""
        if self._ending:
            return
        self.drain()
        with self._lock:
            self._ending = True
            if self._log:
                self._log.ending = True
        if any(self._last) or any(self._chosen):
            self._start_work()
        else:
            self.closed = True

    def _on_readable(self, stream: int) -> None:
        if size := self._read(stream):
            now = time.monotonic()
            same = stream == self._burst_stream and now < self._burst_until
            self._burst = self._burst + 1 if same else 0
            self._burst_stream, self._burst_until = stream, now + _BURST_GAP
            if size > _PIPE // 2 or self._burst >= _FLOOD:
                self._widen(stream)
            self._pipes.trickling |= self._burst >= _FLOOD and size < self._read_sizes[stream] // 4
            with self._lock:
                self._paused = self._queued >= _MOST_QUEUED
                for descriptor in self._sources.values() if self._paused else ():
                    self._pipes.forget(descriptor)
            self._start_work()

    def _widen(self, stream: int) -> None:
        if self._read_sizes[stream] == _PIPE and self._pipes.widen(self._sources[stream], _WIDE_PIPE):
            self._read_sizes[stream] = _WIDE_PIPE

    def _read(self, stream: int) -> int:
        try:
            data = os.read(self._sources[stream], self._read_sizes[stream])
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if not data:
            self._close_source(stream)
            return 0
        self._last[stream] = (self._last[stream] + data[-self._kept :])[-self._kept :]
        with self._lock:
            self._queue.append((stream, time.time(), data))
            self._queued += len(data) + _COST_OF_A_READ
        return len(data)

    def _close_source(self, stream: int) -> None:
        if (descriptor := self._sources.pop(stream, None)) is not None:
            self._pipes.close(descriptor)

    def _start_work(self) -> None:
        with self._lock:
            idle, self._working = not self._working, True
        if idle:
            self._threads.run(self._write_in_thread)

    def _open_in_thread(self, umask: int, head: str, first: Sequence[Callable[[], None]]) -> None:
        try:
            for call in first:
                call()
            for stream, path in enumerate(self._chosen):
                self._files[stream] = OutputFile(path, umask, times_path(head, stream)) if path else None
        except Exception as error:
            self.failure = error
        self._threads.tell_loop(partial(setattr, self, "opened", True))
        self._write_in_thread()

    def _write_in_thread(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    if self._ending:
                        break
                    self._working = False
                    return
                stream, at, data = self._queue.popleft()
                self._queued -= len(data) + _COST_OF_A_READ
                if self._paused and self._queued <= _MOST_QUEUED // 2:
                    self._paused = False
                    self._threads.tell_loop(self.watch)
                if self._log is None and self._files[stream] is None:
                    self._log = self._new_log()
                    self._log.ending = self._ending
            self._store_in_thread(stream, at, data)
        try:
            self._close_in_thread()
        finally:
            self.closed = True
            if self.wakes_loop:
                self._threads.tell_loop(lambda: None)

    def _store_in_thread(self, stream: int, at: float, data: bytes) -> None:
        if (file := self._files[stream]) is None:
            assert self._log is not None
            self._log.write(stream, at, data, self._warn_in_thread)
        elif stream not in self._broken:
            try:
                file.write(at, data, self._warn_in_thread)
            except OSError as error:  # the rank's own next write then fails too
                self._broken.add(stream)
                self._warn_in_thread(f"cannot write {shown(file.path)}: {error.strerror}")
                self._threads.tell_loop(partial(self._close_source, stream))

    def _close_in_thread(self) -> None:
        sizes = [0, 0]
        if self._log:
            unwritten = self._log.close(self._warn_in_thread)
            self.unwritten = unwritten if any(unwritten) else None
            sizes = self._log.sizes
        for stream, file in enumerate(self._files):
            if file:
                sizes[stream] = file.size()
                try:
                    file.close()
                except OSError as error:  # NFS tells of a failed write only now
                    self._warn_in_thread(f"cannot write {shown(file.path)}: {error.strerror}")
        self.sizes = sizes[0], sizes[1]

    def _warn_in_thread(self, text: str) -> None:
        if text != self._warning:
            self._warning = text
            self._threads.tell_loop(partial(self._on_warning, text))
