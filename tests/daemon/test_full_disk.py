"""A full disk refuses new jobs clearly and damages nothing."""

import contextlib
import re
import sqlite3
import subprocess

import pytest

from rigs.needs import need_root
from rigs.pools import end_tagged, eventually, kill


@pytest.fixture
def disk(tmp_path, tag):
    need_root("to mount a small disk")
    (path := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", path], check=True)
    yield path
    end_tagged(tag)
    subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filling", "ab", buffering=0) as file:
        while True:
            file.write(bytes(2**16))


def is_sound(home):
    with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store:
        return store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_running_jobs_end_truly_and_new_ones_are_refused_until_there_is_room(disk, new_home, gate):
    home = new_home(path=disk / "home")
    running = home.until(home.submit("sh", "-c", f"{gate.shell}; exit 3"), "running")["id"]
    queued = home.submit("--after-any", running, "echo", "kept")
    eventually(lambda: (home.path / "pool.db-wal").stat().st_size > 2**20)

    fill(disk)

    assert "is full" in home.refused("submit", "true", status=125)
    assert "is full" in home.hirsel("doctor").stdout
    eventually(lambda: "no room for logs" in (home.node()["reason"] or ""))
    gate.open()
    assert home.ended(running)["exit_code"] == 3
    assert "is full" in home.show(queued)["reason"]

    (disk / "filling").unlink()

    assert home.hirsel("attach", queued).stdout == "kept\n"
    assert home.submit("true") == "3" and is_sound(home)


def test_a_store_that_runs_out_of_room_loses_no_task(disk, new_home, gate):
    home = new_home(path=disk / "home")
    first = home.until(home.submit(*gate.command), "running")["id"]
    sweep = home.submit("--after", first, "--array", "1-50", "sh", "-c", "echo {index} >> ran")
    home.hirsel("down", "--keep-jobs")  # which gives the write-ahead log's room back
    fill(disk)

    assert re.search("is full|No space left", home.refused("up", status=125))

    gate.open()
    (disk / "filling").unlink()
    home.hirsel("up")
    home.hirsel("wait", first, sweep)
    kill(home.controller_pid())
    assert sorted(map(int, (home.folder / "ran").read_text().split())) == list(range(1, 51))
    assert is_sound(home)
