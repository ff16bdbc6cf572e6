"""What a node remembers for a restored pool."""

import contextlib
import os
import subprocess

import pytest

from hirsel.home.layout import Home
from hirsel.model.messages import Started
from hirsel.node import attempt_history
from hirsel.node.attempt_history import AttemptHistory
from rigs.needs import need_root


def home_in(folder):
    os.makedirs((home := Home(str(folder))).host)
    return home


def note(history, tickets):
    for ticket in tickets:
        history.note_reports([Started(ticket, 0, 100, 0.0)])


def remembered(home):
    return [report.ticket for report in AttemptHistory(home).recount([]).reports]


@pytest.fixture
def small_disk(tmp_path):
    need_root("to mount a small disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_costs_only_what_is_beyond_the_reserve(small_disk):
    home = home_in(small_disk)
    note(AttemptHistory(home), [0])
    with contextlib.suppress(OSError):
        (small_disk / "filling").write_bytes(bytes(2**21))

    note(restarted := AttemptHistory(home), range(1, 10_000))
    (small_disk / "filling").unlink()
    note(restarted, [10_000])

    *kept, last = remembered(home)
    assert kept == list(range(len(kept))) and 2_000 < len(kept) < 10_000 and last == 10_000


def test_the_oldest_entries_make_way(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt_history, "_FILE_BYTES", 1000)
    home = home_in(tmp_path)

    note(AttemptHistory(home), range(100))
    note(AttemptHistory(home), range(100, 105))

    kept = remembered(home)
    assert kept == list(range(105 - len(kept), 105)) and 10 < len(kept) < 100
