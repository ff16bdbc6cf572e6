"""This module decides where each task's standard streams lead, and writes those that pass through `srun`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from hirsel.home.files import write_all
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.job_flags import Options

_FLAGS = ("input", "output", "error")
_BY_TASK_OR_NODE = re.compile(r"%[0-9]*[tnN]")
_LONGEST_LINE = 2**16
"""A longer line is written in parts, between which another task's line may come."""


class Streams:
    """A file that is named for a task or a node is opened on that node. `srun` itself opens any other."""

    def __init__(
        self, options: Options, tasks: int, append: bool, file_name: Callable[[str, int], str]
    ) -> None:
        self._targets = [options.get(flag) or "all" for flag in _FLAGS]
        if not options.get("error") and not self._targets[1].isdecimal():
            self._targets[2] = self._targets[1]
        if self._targets[0] == "all" and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            self._targets[0] = "none"
        self._terminal, self._file_name, self._append = "pty" in options, file_name, append
        self._width = len(str(tasks - 1)) if "label" in options and not self._terminal else 0
        self._by_lines = bool(self._width) or not (tasks == 1 or options.keys() & {"unbuffered", "pty"})
        self._opened: dict[str, int] = {}
        self._descriptors: dict[tuple[int, int], int] = {}
        self._unwritten: dict[tuple[int, int], bytes] = {}
        self._mid_line: set[tuple[int, int]] = set()

    def files_of(self, task: int) -> dict[str, str]:
        """Return the files that a task's node opens for it. Its other streams are made ready here."""
        if self._terminal:
            self._descriptors[task, 1] = 1
            return dict.fromkeys(_FLAGS, os.devnull) if task else {}
        files = {}
        for stream, target in enumerate(self._targets):
            if target.lower() == "none" or (target.isdecimal() and int(target) != task):
                files[_FLAGS[stream]] = os.devnull
            elif target.lower() == "all" or target.isdecimal():
                self._descriptors[task, stream] = stream
            elif _BY_TASK_OR_NODE.search(target.replace("%%", "")) and not (stream and self._width):
                files[_FLAGS[stream]] = self._file_name(target, task)
            else:
                self._descriptors[task, stream] = self._open(self._file_name(target, task), stream)
        return files

    def _open(self, path: str, stream: int) -> int:
        if path not in self._opened:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * (not self._append)
            if path.startswith(("/dev/", "/proc/")):  # as /dev/stdout is the job's own file
                flags &= ~os.O_TRUNC
            try:
                self._opened[path] = os.open(path, flags if stream else os.O_RDONLY, 0o666)
            except OSError as error:
                name = ("stdin", "stdout", "stderr")[stream]
                raise SlurmError(f"Could not open {name} file {path}: {error.strerror}") from None
            if not stream:
                os.dup2(self._opened[path], 0)
        return self._opened[path]

    def write(self, task: int, stream: int, data: bytes) -> None:
        """Write whole lines, so that the tasks' do not mix. A progress bar's line ends where it returns."""
        if self._by_lines:
            data = self._unwritten.pop((task, stream), b"") + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - end < _LONGEST_LINE:
                data, self._unwritten[task, stream] = data[:end], data[end:]
        self._put(task, stream, data)

    def finish(self, task: int) -> None:
        for stream in (1, 2):
            rest = self._unwritten.pop((task, stream), b"")
            self._put(
                task, stream, rest + b"\n" * bool(self._width and (rest or (task, stream) in self._mid_line))
            )

    def _put(self, task: int, stream: int, data: bytes) -> None:
        if not data:
            return
        if self._width:
            label, whole = b"%*d: " % (self._width, task), data.endswith(b"\n")
            first = b"" if (task, stream) in self._mid_line else label
            data = first + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
            (self._mid_line.discard if whole else self._mid_line.add)((task, stream))
        write_all(self._descriptors[task, stream], data)
