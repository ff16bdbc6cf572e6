"""This module names and reads jobs' logs. They are bytes on the node's own disk, read only in chunks."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import stat

from hirsel.home.job_folders import job_folders
from hirsel.home.log_reading import LONGEST_TAIL, read_log
from hirsel.home.log_segments import LONG, LogPaths, long_logs, release
from hirsel.home.output_times import pieces_of, times_path
from hirsel.model.jobs.folders import job_folder
from hirsel.model.messages import LogChunk, LogRead, ReadLogs, ReleaseLogs

_BLOCK = 2**16


def own_log(logs: str, folder: str, index: int | None, attempt: int, rank: int) -> LogPaths:
    """Return the paths of the pool's own log of one rank. Arrays get a folder for every thousand tasks."""
    name = f"{attempt}.{rank}" if index is None else f"{index}.{attempt}.{rank}"
    group = "" if index is None else f"{index // 1000}/"
    return LogPaths(f"{logs}/{folder}/{group}{name}.log", f"{logs}/{folder}/{LONG}/{name}")


def chosen_log(pattern: bytes, fields: dict[bytes, bytes], gang: bool) -> bytes:
    """Return the file that `--output` or `--error` names. Ranks never share one: NFS would mangle it."""
    if gang and b"{rank}" not in pattern and not pattern.startswith(b"/dev/"):
        stem, suffix = os.path.splitext(pattern)
        pattern = stem + b".{rank}" + suffix
    return re.sub(rb"\{([^{}]+)\}", lambda match: fields.get(match[1], match[0]), pattern)


def read_logs(logs: str, order: ReadLogs) -> list[LogChunk]:
    budget = max(order.budget // max(1, len(order.reads)), 1024)
    folder, chunks = job_folder(order.job, order.tag), list[LogChunk]()
    for (rank, own), group in itertools.groupby(order.reads, lambda read: (read.rank, read.path is None)):
        paths, reads = own_log(logs, folder, order.index, order.attempt, rank), list(group)
        if own:
            chunks += _read_own(paths, reads, budget, order.attached)
        else:
            chunks += (_read_chosen(paths, read, budget) for read in reads)
    return chunks


def release_logs(logs: str, order: ReleaseLogs) -> None:
    for folder in long_logs(f"{logs}/{job_folder(order.job, order.tag)}"):
        if not folder.endswith(f".{order.spared_rank}"):
            release(folder)


def _read_own(paths: LogPaths, reads: list[LogRead], budget: int, attached: bool) -> list[LogChunk]:
    plain = [paths.head.removesuffix("log") + ("out", "err")[read.stream] for read in reads]
    if not os.path.lexists(paths.head) and any(map(os.path.lexists, plain)):  # from before revision 1
        return [_read(path, read, budget) for path, read in zip(plain, reads, strict=True)]
    try:
        return read_log(paths, reads, budget * len(reads), attached)
    except OSError as error:
        return [_unreadable(paths.head, read, error) for read in reads]


def _read_chosen(paths: LogPaths, read: LogRead, budget: int) -> LogChunk:
    assert read.path is not None
    chunk = _read(read.path, read, budget)
    if chunk.data and (
        pieces := pieces_of(times_path(paths.head, read.stream), chunk.offset, len(chunk.data))
    ):
        size = sum(length for _, _, length in pieces)
        return LogChunk(chunk.offset, chunk.data[:size], pieces=pieces, more=size < len(chunk.data))
    return chunk


def _unreadable(path: str | bytes, read: LogRead, error: OSError) -> LogChunk:
    shown = os.fsencode(path).decode("utf-8", "backslashreplace")
    return LogChunk(read.offset, problem=f"cannot read {shown}: {error.strerror}")


def _read(path: str | bytes, read: LogRead, budget: int) -> LogChunk:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return LogChunk(read.offset)
        with open(path, "rb", buffering=0) as file:
            end = os.fstat(file.fileno()).st_size if read.end is None else read.end
            offset = read.offset
            if read.tail is not None:
                floor = max(offset, end - min(read.tail_bytes or LONGEST_TAIL, LONGEST_TAIL))
                offset = _start_of_tail(file.fileno(), floor, end, read.tail)
            return LogChunk(offset, os.pread(file.fileno(), max(0, min(budget, end - offset)), offset))
    except OSError as error:
        return _unreadable(path, read, error)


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
