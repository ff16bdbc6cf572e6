"""This module names and reads jobs' logs. They are bytes on the node's own disk, read only in chunks."""

from __future__ import annotations

import os
import re
import shutil
import stat

from hirsel.home.job_folders import job_folders
from hirsel.model.jobs.folders import job_folder
from hirsel.model.messages import LogChunk, LogRead, ReadLogs

_BLOCK = 2**16
_LONGEST_TAIL = 64 * 2**20


def own_log(logs: str, folder: str, index: int | None, attempt: int, rank: int, stream: int) -> str:
    """Return the pool's own file for one stream. Arrays get a folder for every thousand tasks."""
    task = "" if index is None else f"{index // 1000}/{index}."
    return f"{logs}/{folder}/{task}{attempt}.{rank}.{'err' if stream else 'out'}"


def chosen_log(pattern: bytes, fields: dict[bytes, bytes], gang: bool) -> bytes:
    """Return the file that `--output` or `--error` names. Ranks never share one: NFS would mangle it."""
    if gang and b"{rank}" not in pattern and not pattern.startswith(b"/dev/"):
        stem, suffix = os.path.splitext(pattern)
        pattern = stem + b".{rank}" + suffix
    return re.sub(rb"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), pattern)


def read_logs(logs: str, order: ReadLogs) -> list[LogChunk]:
    budget = max(order.budget // max(1, len(order.reads)), 1024)
    folder = job_folder(order.job, order.tag)
    return [
        _read(
            read.path or own_log(logs, folder, order.index, order.attempt, read.rank, read.stream),
            read,
            budget,
        )
        for read in order.reads
    ]


def last_lines(path: str | bytes, start: int, end: int) -> bytes:
    read = LogRead(0, 0, max(start, end - 2048), end, tail=10)
    return _read(path, read, 2048).data


def _read(path: str | bytes, read: LogRead, budget: int) -> LogChunk:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return LogChunk(read.offset)
        with open(path, "rb", buffering=0) as file:
            end = os.fstat(file.fileno()).st_size if read.end is None else read.end
            offset = read.offset
            if read.tail is not None:
                floor = max(offset, end - min(read.tail_bytes or _LONGEST_TAIL, _LONGEST_TAIL))
                offset = _start_of_tail(file.fileno(), floor, end, read.tail)
            return LogChunk(offset, os.pread(file.fileno(), max(0, min(budget, end - offset)), offset))
    except OSError as error:
        shown = os.fsencode(path).decode("utf-8", "backslashreplace")
        return LogChunk(read.offset, problem=f"cannot read {shown}: {error.strerror}")


def _start_of_tail(descriptor: int, floor: int, end: int, lines: int) -> int:
    if not lines:
        return end
    position = end - 1  # a newline at the very end begins no line
    while position > floor:
        begin = max(floor, position - _BLOCK)
        block = os.pread(descriptor, position - begin, begin)
        at = len(block)
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            lines -= 1
            if not lines:
                return begin + at + 1
        position = begin
    return floor


def forget_logs(logs: str, jobs: list[int]) -> None:
    forgotten = set(jobs)
    for name, job in job_folders(logs).items():
        if job in forgotten:
            shutil.rmtree(f"{logs}/{name}", ignore_errors=True)
