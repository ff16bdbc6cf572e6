"""A log reads back as it was written, and a cut keeps its start and its end and says what is missing."""

import errno
import os
import random
import shutil

import pytest

from hirsel.home import log_segments
from hirsel.home.log_cutting import cut_from
from hirsel.home.logs import own_log, read_logs, release_logs
from hirsel.model.messages import LogRead, ReadLogs, ReleaseLogs
from hirsel.node.keeper.output.log_writer import LogWriter, Room


class Log:
    def __init__(self, folder, job=1, max_log=None, attached=False):
        self.logs, self.job, self.paths = str(folder), job, own_log(str(folder), str(job), None, 1, 0)
        self.writer = LogWriter(self.paths, Room(self.logs), max_log, attached, array=False)
        self.written, self.warnings = [], []

    def write(self, data, stream=0):
        self.written.append((stream, data))
        self.writer.write(stream, 1000.0 + len(self.written), data, self.warnings.append)

    def close(self):
        self.writer.close(self.warnings.append)

    def whole(self, stream=0):
        return b"".join(data for each, data in self.written if each == stream)

    def chunks(self, budget=2**20, tail=None, offsets=None, attached=False, ended=True):
        offsets = offsets or [0, 0]
        while True:
            reads = [
                LogRead(0, n, offsets[n], self.writer.sizes[n] if ended else None, tail=tail) for n in (0, 1)
            ]
            chunks, tail = (
                read_logs(self.logs, ReadLogs(0, self.job, None, 1, reads, budget, attached=attached)),
                None,
            )
            for stream, chunk in enumerate(chunks):
                assert chunk.problem is None
                offsets[stream] = chunk.offset + len(chunk.data)
                yield stream, chunk
            if not chunks[0].more:
                return

    def text(self, stream=0, **choices):
        chunks = (chunk for each, chunk in self.chunks(**choices) if each == stream)
        return b"".join(f"<{x.dropped}>".encode() * bool(x.dropped) + x.data for x in chunks)


def lines(first, count):
    return b"".join(b"%07d\n" % number for number in range(first, first + count))


@pytest.mark.parametrize("seed", range(12))
def test_what_is_kept_is_true_in_order_and_within_the_limit(tmp_path, seed):
    rng = random.Random(seed)
    limit = rng.choice([1000, 20_000, 300_000, 10**9])
    log = Log(tmp_path, max_log=limit)
    for _ in range(rng.choice([3, 150])):
        log.write(bytes(rng.choices(b"ab\r\n", k=rng.choice([1, 7, 300, 9000]))), int(rng.random() < 0.3))
    log.close()

    kept, ends, pieces = 0, [0, 0], []
    for stream, chunk in log.chunks(budget=rng.choice([2048, 2**20])):
        assert chunk.data == log.whole(stream)[chunk.offset : chunk.offset + len(chunk.data)]
        assert bool(chunk.dropped) == (chunk.offset > ends[stream])
        kept, ends[stream] = kept + len(chunk.data), chunk.offset + len(chunk.data)
        pieces += [(order, at, stream) for order, at, _ in chunk.pieces]
    total = len(log.whole(0)) + len(log.whole(1))
    assert ends == [len(log.whole(0)), len(log.whole(1))] and not log.warnings
    assert kept == total if total <= limit else limit // 3 < kept <= limit
    times = [at for _, at, _ in sorted(pieces)]
    assert times == sorted(times) and (times[0], times[-1]) == (1001, 1000 + len(log.written))
    assert all(log.written[int(at) - 1001][0] == stream for _, at, stream in pieces)


def test_a_cut_falls_between_lines_and_names_its_size(tmp_path):
    log = Log(tmp_path, max_log=8192)
    for first in range(0, 100_000, 777):
        log.write(lines(first, 777))
    log.close()

    start, notice, end = log.text().replace(b">", b"<").split(b"<")
    assert start == lines(0, 256) and log.whole().endswith(b"\n" + end)
    size = (len(log.whole()) - len(start) - len(end)) / 1024
    assert notice.decode().endswith(
        "of standard output were dropped here, because the log passed max_log (8 KiB)"
    )
    assert abs(float(notice.split()[0]) - size) < 1


@pytest.mark.parametrize("count", [0, 1, 5, 700, 10**6])
def test_a_tail_counts_each_streams_own_lines(tmp_path, count):
    log = Log(tmp_path, max_log=10**6)
    log.write(b"early\nwarning", 1)
    data = lines(0, 90_000)
    for at in range(0, len(data), 1001):
        log.write(data[at : at + 1001])

    for stream in (0, 1):
        wanted = log.whole(stream).splitlines(True)[-count:] if count else []
        assert log.text(stream, tail=count, ended=False) == b"".join(wanted)


def test_an_attached_reader_misses_nothing_and_its_release_completes_the_cut(tmp_path):
    log, offsets, got = Log(tmp_path, max_log=10_000, attached=True), [0, 0], b""
    for first in range(0, 30_000, 1000):
        log.write(lines(first, 1000))
        if first in (10_000, 20_000):
            got += log.text(offsets=offsets, attached=True, ended=False)
    log.close()

    assert b"dropped" in log.text()
    assert got + log.text(offsets=offsets) == log.whole()
    release_logs(log.logs, ReleaseLogs(0, 1, "", spared_rank=0))
    assert len(log.text()) > 50_000
    release_logs(log.logs, ReleaseLogs(0, 1, ""))
    assert len(log.text()) < 10_200


def test_the_largest_log_is_cut_first_and_stays_cut(tmp_path):
    small, large = Log(tmp_path, 1, max_log=2**23), Log(tmp_path, 2, max_log=2**23)
    for log, count in ((small, 5), (large, 7)):
        for _ in range(count):
            log.write(lines(0, 1) * 2**17)

    next_largest = cut_from(str(tmp_path), cut_from(str(tmp_path), None))

    assert next_largest > 2**21 and small.text() == small.whole()
    for _ in range(6):
        large.write(lines(1, 1) * 2**17)
    assert b"because the disk ran short" in large.text() and len(large.text()) < 3.1 * 2**20


def test_a_disk_that_takes_nothing_costs_the_middle_and_not_the_end(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    log = Log(tmp_path)
    log.write(b"first\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", refuse)
        log.write(lines(0, 50_000))
    log.write(b"last\n")
    log.close()

    assert log.text().startswith(b"first\n<") and log.text().endswith(b"0049999\nlast\n")
    assert "No space left" in log.warnings[0]


def test_a_log_goes_on_after_its_folder_is_deleted(tmp_path):
    log = Log(tmp_path / "logs")
    log.write(b"before\n")
    shutil.rmtree(tmp_path / "logs")
    log.write(b"after\n")

    assert log.text().startswith(b"<7 B of standard output") and log.text().endswith(b">after\n")


@pytest.mark.parametrize("junk", [b"\0" * 4096, b"\xff" * 99, log_segments.RECORD.pack(0, 5, 1.0)[:9]])
def test_a_torn_end_costs_nothing_before_it(tmp_path, junk):
    log = Log(tmp_path)
    log.write(b"whole\n")
    with open(log.paths.head, "ab") as file:
        file.write(junk)

    assert log.text(ended=False) == log.text(ended=False, tail=1) == b"whole\n"
