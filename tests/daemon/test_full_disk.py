"""A disk that runs short costs only the middle of large logs. A full one is explained, and can be cleared."""

import contextlib
import re
import shutil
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


def test_a_flood_is_cut_after_any_larger_log_and_its_neighbour_can_still_write(disk, new_home, gate):
    home = new_home(path=disk / "home")
    small = ("--cpus", "0.1", "sh", "-c")
    home.hirsel("wait", home.submit(*small, "seq 1500000"), home.submit(*small, "seq 100000"))
    assert "dropped" not in home.logs("1")

    flood = home.submit(*small, f"echo start; yes | head -c 200000000; touch flooded; {gate.shell}; echo end")
    eventually((home.folder / "flooded").exists)
    home.hirsel("run", *small, f"head -c 2000000 /dev/zero > {disk}/saved")
    attached = home.hirsel("run", *small, "yes | head -c 40000000").stdout
    gate.open()

    assert home.ended(flood)["state"] == "succeeded" and attached == "y\n" * 20_000_000
    for job, start, end in (("1", "1\n", "1500000\n"), (flood, "start\n", "y\nend\n")):
        text = home.logs(job)
        assert text.startswith(start) and text.endswith(end) and text.count("the disk ran short") == 1
    assert "dropped" not in home.logs("2")


def test_a_full_disk_is_explained_and_the_advice_clears_it(disk, new_home, gate):
    home = new_home(path=disk / "home")
    save = 'mkdir -p "$HIRSEL_CHECKPOINT_DIR"; echo saving; cat {} > "$HIRSEL_CHECKPOINT_DIR/weights"'
    for _ in range(2):
        home.hirsel("run", "sh", "-c", save.format("/dev/null"))
    running = home.until(home.submit("--cpus", "0.1", *gate.command), "running")["id"]
    eventually(lambda: (home.path / "pool.db-wal").stat().st_size > 2**20)
    home.hirsel("run", "--cpus", "0.1", "sh", "-c", save.format("/dev/zero"), status=1)

    eventually(lambda: "of checkpoints of job 4" in home.hirsel("status").stdout)
    (short,) = home.node()["short_disks"]
    assert short["full"] and short["holders"][0]["job"] == "4" and short["holders"][0]["bytes"] > 10**7
    assert "`hirsel prune 4 --checkpoints`" in home.hirsel("doctor").stdout
    refusal = home.refused("submit", "true", status=125)
    assert "has not ended" in home.refused("prune", "1", running) and "of job 4" in refusal
    assert home.json("prune", "1", "--checkpoints")["checkpoint_folders"] == 1
    assert len(list(home.path.glob("checkpoints/*"))) == 2

    for command in re.findall(r"`hirsel (.*?)`", refusal):
        home.hirsel(*command.split())

    assert not list(home.path.glob("checkpoints/*")) and not list(home.path.glob("hosts/*/logs/*"))
    shutil.rmtree(logs := next(home.path.glob("hosts/*/logs")))
    eventually(logs.exists)
    assert home.hirsel("run", "--cpus", "0.1", "echo", "again").stdout == "again\n"
    assert home.show(running)["state"] == "running" and is_sound(home)
