"""The store's file: its version, its failures, and pruning."""

import asyncio
import contextlib
import getpass
import re
import resource
import sqlite3

import psutil
import pytest

import hirsel
from hirsel.config.settings import PoolSettings
from hirsel.controller.controller import Controller
from hirsel.controller.store.database import Database
from hirsel.controller.store.migrations import _MIGRATIONS
from hirsel.controller.store.records import Store
from hirsel.home.disks import is_networked
from hirsel.home.layout import Home
from hirsel.model.errors import StoreFailed
from hirsel.model.jobs.submission import parse_submission
from hirsel.scheduling.state import events
from rigs.core import node
from rigs.pools import eventually


def test_a_newer_store_is_refused_by_name_and_left_alone(home):
    home.hirsel("run", "true")
    home.hirsel("down")
    with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store:
        store.execute("PRAGMA user_version = 99")
    before = (home.path / "pool.db").read_bytes()

    assert "format 99, from a newer release" in home.refused("up", status=125)
    assert (home.path / "pool.db").read_bytes() == before


def test_a_store_of_the_first_format_is_brought_up_to_date(home):
    job = home.submit("true")
    home.hirsel("wait", job)
    home.hirsel("down")
    with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store:
        for name in re.findall(r"CREATE TABLE (\w+)", "".join(_MIGRATIONS[1:])):
            store.execute(f"DROP TABLE {name}")
        for column in ("user", "folded_name", "started_at", "run_seconds"):
            store.execute(f"ALTER TABLE jobs DROP COLUMN {column}")
        store.execute("PRAGMA user_version = 1")

    home.hirsel("up", "--simulate", "t4")

    assert home.show(job)["state"] == "succeeded" and home.json("lease", "--offering", "gpu")["id"] == "L1"
    with hirsel.connect(home.path) as pool:
        found = pool.request("GET", "/v1/search", {"text": "TRU", "user": getpass.getuser(), "sort": "time"})
    assert [each["id"] for each in found["jobs"]] == [job]


def test_a_damaged_store_is_named_and_left_alone(home):
    home.path.mkdir()
    (home.path / "pool.db").write_bytes(b"not a database" * 100)

    assert "pool.db" in home.refused("run", "true", status=125)
    assert (home.path / "pool.db").read_bytes() == b"not a database" * 100


def test_a_write_that_fails_changes_nothing_and_is_made_up_for(home, gate):
    job = home.until(home.submit("sh", "-c", f"{gate.shell}; exit 5"), "running")["id"]
    controller = psutil.Process(home.controller_pid())
    limits = controller.rlimit(resource.RLIMIT_FSIZE)
    controller.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))

    assert "cannot write to the pool's store" in home.refused("submit", "touch", "ran", status=125)
    assert "cannot write" in home.refused("cancel", job, status=125)
    assert "cannot write" in home.status()["controller"]["problem"]
    gate.open()
    controller.rlimit(resource.RLIMIT_FSIZE, limits)

    assert (home.ended(job)["exit_code"], home.show(job)["attempt"]) == (5, 1)
    assert len(home.json("jobs", "--all")) == 1 and not (home.folder / "ran").exists()


def test_pruning_takes_old_jobs_and_their_logs_and_nothing_of_the_users(home, gate):
    home.configure("[pool]\nkeep_jobs = 1\n")
    script = 'mkdir -p "$HIRSEL_CHECKPOINT_DIR"; echo 1 > "$HIRSEL_CHECKPOINT_DIR/step"; echo said'
    running = home.submit("--cpus", "0.1", *gate.command)
    home.hirsel("run", "--cpus", "0.1", "sh", "-c", script)
    home.hirsel("run", "--cpus", "0.1", "--output", "mine.log", "sh", "-c", script)
    home.hirsel("run", "--cpus", "0.1", "echo", "newest")

    home.hirsel("prune")

    assert [job["id"] for job in home.json("jobs", "--all")] == [running, "4"]
    assert "was pruned" in home.refused("show", "2")
    eventually(lambda: sorted(path.name[:2] for path in home.path.glob("hosts/*/logs/*")) == ["4-"])
    assert (home.folder / "mine.log").read_text() == "said\n"
    assert len(list(home.path.glob("checkpoints/*/step"))) == 2
    assert home.json("prune", "--older-than", "0") == {"pruned": 1}
    assert home.submit("true") == "5"


def test_pruning_happens_by_itself(home):
    home.configure('[pool]\nkeep_for = "1s"\n')
    home.hirsel("run", "true")

    eventually(lambda: home.json("jobs", "--all") == [] and not list(home.path.glob("hosts/*/logs/*")))


def test_network_file_systems_are_known_by_the_nearest_mount(tmp_path):
    (mounts := tmp_path / "mounts").write_text(
        "a / ext4 rw 0 0\nserver:/h /lab\\040homes nfs4 rw 0 0\nb /lab\\040homes/local xfs rw 0 0\n"
    )

    found = [
        is_networked(path, str(mounts)) for path in ("/lab homes/x", "/lab homes/local/x", "/lab homesx")
    ]

    assert found == [True, False, False]


def test_an_end_that_nobody_waits_for_is_stored_and_one_not_yet_stored_can_be_followed(home):
    home.hirsel("up")
    with (
        hirsel.connect(home.path) as pool,
        contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store,
    ):
        job = pool.submit(["true"])
        for _ in range(100):  # each comes about as the one before it ends
            job = pool.submit(["true"], after=job)

        eventually(lambda: store.execute("SELECT sum(succeeded) FROM jobs").fetchone() == (101,))


@pytest.mark.parametrize("page", [1024, 4096])
def test_the_reserve_is_made_once_and_holds_the_log_whatever_the_size_of_a_page(tmp_path, page):
    with contextlib.closing(sqlite3.connect(tmp_path / "pool.db")) as store:
        store.executescript(f"PRAGMA page_size = {page}; PRAGMA journal_mode = WAL;")
    with contextlib.closing(Database(str(tmp_path / "pool.db"))) as database:
        database.keep_reserve()
        capacity, written = (tmp_path / "pool.db-wal").stat().st_size, database.sql.total_changes

        database.keep_reserve()

        assert database.sql.total_changes == written
        database.sql.execute("PRAGMA synchronous = OFF")
        for number in range(2 * capacity // page):
            database.sql.execute("REPLACE INTO meta VALUES ('number', ?)", (number,))
        assert (tmp_path / "pool.db-wal").stat().st_size <= capacity * 1.05


def test_a_commit_that_took_effect_but_reported_an_error_does_not_cost_the_next_job_its_id(tmp_path):
    class LateFailure(Store):
        def save(self, *arguments):
            super().save(*arguments)
            raise StoreFailed("an I/O error")

    async def submit():
        store = LateFailure(Database(str(tmp_path / "pool.db")))
        controller = Controller(Home(str(tmp_path)), PoolSettings(), store, "n1")
        controller.pool.handle(events.Joined(node(), 300), 0)
        submission = parse_submission({"command": ["true"], "cwd": "/"})
        with contextlib.closing(store.database), pytest.raises(StoreFailed):
            controller.apply_and_commit(events.Submitted(1, "ada", submission.spec), (1, submission))
        return controller.last_job

    assert asyncio.run(submit()) == 1
