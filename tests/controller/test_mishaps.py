"""A store is deleted, replaced or damaged, and a backup brings it back."""

import contextlib
import os
import shutil
import sqlite3
import stat
import tempfile
import zipfile
from pathlib import Path

import pytest

import hirsel
from hirsel.controller.store.archive import back_up
from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.controller.store.database import Database
from hirsel.controller.store.migrations import VERSION
from hirsel.daemon.restore import restore
from hirsel.dvm.prrte import find_prrte
from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest, StoreFailed
from rigs.mpi import daemons
from rigs.needs import need, need_root
from rigs.pools import HIRSEL, alive, eventually

RESUMING = ("sh", "-c", 'mkdir -p "$HIRSEL_CHECKPOINT_DIR"; cd "$HIRSEL_CHECKPOINT_DIR"; touch $0; ls')
RELEASED = Path(__file__).parents[1] / "released/store-4/pool.db"


def store_findings(home):
    found = home.json("doctor")["findings"]
    return [
        f"{x['level']}: {x['text']} {x['advice']}"
        for x in found
        if x["subject"] in ("store", "unknown ranks")
    ]


def pid_of(home, job):
    return home.until(job, "running")["ranks"][0]["pid"]


def remove_store(home):
    for path in home.path.glob("pool.db*"):
        path.unlink()


def test_an_older_or_deleted_store_gives_no_id_again_and_kills_nothing(home, gate):
    home.hirsel("up", "--simulate", "t4")
    queued = home.submit("--after", first := home.submit("sleep", "1d"), *RESUMING, "queued")
    home.hirsel("down", "--keep-jobs")
    older = (home.path / "pool.db").read_bytes()
    assert home.hirsel("run", "--cpus", "0.1", *RESUMING, "third").stdout == "third\n"
    pid = pid_of(home, home.submit("--gpu", "1", "--cpus", "0.1", *gate.command))
    home.hirsel("down", "--keep-jobs")

    (home.path / "pool.db").write_bytes(older)
    waiting = home.submit("--gpu", "1", "--cpus", "0.1", *RESUMING, "fifth")

    assert (
        waiting == "5" and alive(pid) and home.show(queued)["held"] and home.show(first)["state"] == "running"
    )
    assert home.show(waiting)["state"] == "queued" and home.node()["gpus"][0]["jobs"] == ["4"]
    assert f"of job 4 (pid {pid})" in "".join(store_findings(home))
    assert "does not know (4)" in home.refused("down")
    gate.open()
    assert home.ended(waiting)["state"] == "succeeded" and home.logs(waiting) == "fifth\n"

    pid = pid_of(home, first)
    home.hirsel("down", "--keep-jobs")
    remove_store(home)
    (home.path / "high-water").unlink()
    assert home.hirsel("run", "--cpus", "0.1", *RESUMING, "sixth").stdout == "sixth\n"
    assert [job["id"] for job in home.json("jobs", "--all")] == ["6"] and alive(pid)
    home.hirsel("down", "--force", "--grace", "0")
    assert not alive(pid)


def test_a_store_that_is_deleted_under_the_pool_is_put_back_and_nothing_is_accepted_meanwhile(home, gate):
    pid = pid_of(home, job := home.submit(*gate.command))
    controller = home.controller_pid()
    with hirsel.connect(home.path) as pool:
        remove_store(home)
        with pytest.raises(hirsel.HirselError):
            pool.request("POST", "/v1/jobs", {"command": ["true"], "cwd": "/"})
    eventually(lambda: not alive(controller))

    assert home.submit("true") == "2" and pid_of(home, job) == pid and "was deleted" in home.log()


@pytest.mark.parametrize("mishap", ["deleted", "replaced", "emptied", "without its log"])
def test_a_store_takes_no_write_that_would_be_lost(tmp_path, mishap):
    path = tmp_path / "pool.db"
    Database(str(path)).close()
    with contextlib.closing(Database(str(path))) as database:
        database.write("REPLACE INTO meta VALUES ('one', 1)")
        {
            "deleted": path.unlink,
            "replaced": lambda: os.replace(shutil.copy(path, tmp_path / "copy"), path),
            "emptied": lambda: os.truncate(path, 0),
            "without its log": (tmp_path / "pool.db-wal").unlink,
        }[mishap]()

        with pytest.raises(StoreFailed, match="takes no more changes"):
            database.write("REPLACE INTO meta VALUES ('two', 2)")


def test_a_damaged_store_is_named_with_its_backup_and_its_jobs_can_still_be_ended(home):
    home.configure('[pool]\nbackup_every = "1s"\n')
    pid = pid_of(home, job := home.submit("sleep", "1d"))
    eventually(lambda: list(home.path.glob("backups/*automatic*")))
    home.hirsel("down", "--keep-jobs")
    newest = max(home.path.glob("backups/*.zip"))
    (home.path / "pool.db").write_bytes(b"not a database" * 100)

    (finding,) = store_findings(home)
    assert finding.startswith("error") and "is damaged" in finding and f"hirsel restore {newest}" in finding
    assert f"hirsel restore {newest}" in home.refused("up", status=125)
    home.hirsel("down", "--force")
    assert not alive(pid) and not home.processes()

    kept = Path(home.json("restore", newest)["kept"])
    assert (kept / "pool.db").read_bytes() == b"not a database" * 100
    home.hirsel("up")
    assert (home.show(job)["state"], home.show(job)["held"]) == ("queued", True)
    assert "stop it first" in home.refused("restore", newest)


def test_jobs_are_ended_after_the_home_was_deleted(home):
    pid = pid_of(home, home.submit("sh", "-c", "trap '' TERM; sleep 1d"))
    home.delete()

    assert "still run here" in home.refused("down")
    home.hirsel("down", "--force", "--grace", "0")

    assert not alive(pid) and not home.processes() and not home.path.exists()


def test_a_pool_that_starts_in_a_deleted_home_leaves_its_ranks_to_finish(home, gate):
    pid = pid_of(home, job := home.submit("--cpus", "0.1", *gate.command))
    checkpoints = Path(home.show(job)["checkpoint_dir"])
    home.delete()

    assert home.submit("true") == "2" and f"of job 1 (pid {pid})" in home.node()["reason"]
    checkpoints.mkdir(parents=True)
    assert home.json("prune", "--checkpoints")["checkpoint_folders"] == 0 and checkpoints.exists()
    gate.open()
    eventually(lambda: home.node()["reason"] is None and len(home.processes("node.keeper")) == 1)


@pytest.mark.parametrize("own_home", [True, False])
def test_jobs_are_ended_after_the_host_was_renamed(home, own_home):
    need_root("to rename the host")
    if not own_home:
        del home.env["HIRSEL_HOME"]
    pid = pid_of(home, home.submit("sleep", "1d"))

    done = home.execute("unshare", "--uts", "sh", "-c", f"hostname renamed && {HIRSEL} down --force")

    assert not alive(pid) and "1 job cancelled" in done.stderr


def test_bad_records_break_neither_the_listing_nor_pruning_nor_other_jobs(home, gate):
    home.hirsel("up", "--cpus", "4")
    with hirsel.connect(home.path) as pool:
        pool.wait([pool.submit(["echo", "hi"], env=home.env) for _ in range(4)])
        running = [pool.submit(gate.command, env=home.env).id for _ in range(2)]
        follower = pool.submit(["true"], after=running[1], env=home.env | {"A": "1"}).id
    pids = [pid_of(home, job) for job in running]
    home.hirsel("down", "--keep-jobs")
    damaged = (
        ("jobs", "id IN (1, 5)"),
        ("commands", "job = 2"),
        ("tasks", "job IN (3, 6)"),
        ("environments", "id = 2"),
    )
    with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store, store:
        for table, rows in damaged:
            store.execute(f"UPDATE {table} SET record = x'c1ff' WHERE {rows}")
    home.hirsel("up")

    states = [job["state"] for job in home.json("jobs", "--all")]
    assert states == ["succeeded"] * 4 + ["failed", "running", "queued"] and all(map(alive, pids))
    assert len(home.hirsel("jobs", "--all").stdout.splitlines()) == 8
    assert "5 records: job 1, job 5" in "".join(store_findings(home))
    gate.open()
    assert "damaged" in home.ended(follower)["reason"] and home.show(running[1])["state"] == "succeeded"
    assert home.json("prune", "--checkpoints")["pruned"] == 0
    assert home.json("prune", "--older-than", "0")["pruned"] == 7
    assert store_findings(home)[0].startswith("ok")


def test_leases_outlive_a_restore_and_no_damaged_record_keeps_the_pool_down(home, gate):
    home.hirsel("up", "--simulate", "t4:3")
    job = home.submit("--gpu", "1", *gate.command)
    pid = pid_of(home, job)
    home.hirsel("quota", "set", "ada", "--gpus", "1")
    with hirsel.connect(home.path) as pool:
        early = pool.lease("gpu", holder="early")["id"]
        home.hirsel("backup", "pool.zip")
        late = pool.lease("gpu", holder="late")
        pool.release(early)
    home.hirsel("down", "--keep-jobs")
    home.hirsel("restore", "pool.zip")
    home.hirsel("up")

    assert [(x["id"], x["holder"]) for x in home.json("leases")] == [(late["id"], "late")]

    home.hirsel("down", "--keep-jobs")
    with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store, store:
        for table in ("nodes", "loans", "quotas", "audit"):
            store.execute(f"UPDATE {table} SET record = x'c1ff'")
    home.hirsel("up")

    assert [(x["id"], x["holder"]) for x in home.json("leases")] == [(late["id"], "late")]
    assert home.count("gpu") == (2, 3) and pid_of(home, job) == pid
    assert "quota ada, audit entry 1" in "".join(store_findings(home))
    assert "is damaged" in home.hirsel("audit").stdout
    gate.open()
    assert home.ended(job)["state"] == "succeeded"


def test_mpi_jobs_run_on_when_a_home_is_wiped_and_restored(new_home, new_gate):
    need(find_prrte(), "PRRTE is not installed")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # so short that the sockets are in the home
        home, first, last = new_home("user", path=Path(folder, "home")), new_gate(), new_gate()
        home.configure('[pool]\ndvm_idle = "0s"\n')
        home.hirsel("up", "--cpus", "6")
        ranks = "--mpi", "-n", "2", *last.command
        adopted = home.submit("--after", home.submit(*first.command), *ranks)
        home.hirsel("backup", "pool.zip")
        first.open()
        pids = [pid_of(home, job) for job in (adopted, home.submit(*ranks))]

        home.delete()
        home.hirsel("restore", "pool.zip")
        home.hirsel("up")
        home.hirsel("run", "--mpi", "-n", "2", "true")

        assert all(map(alive, pids))
        last.open()
        view = home.ended(adopted)
        assert (view["state"], view["attempt"]) == ("succeeded", 1)
        eventually(lambda: not daemons(home.tag))
        home.hirsel("down", "--force")


def test_a_backup_is_private_and_overwrites_only_a_backup(home):
    assert "holds no pool" in home.refused("backup", "pool.zip")
    home.hirsel("run", "true")
    (home.folder / "notes").write_text("mine")

    for _ in range(2):
        home.hirsel("backup", "pool.zip")
        home.hirsel("down")

    assert stat.S_IMODE((home.folder / "pool.zip").stat().st_mode) == 0o600
    assert (
        "is not a backup" in home.refused("backup", "notes") and (home.folder / "notes").read_text() == "mine"
    )


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A home with a store of the released format."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "home").mkdir()
    shutil.copy(RELEASED, tmp_path / "home")
    umask = os.umask(0o22)
    yield Home(tmp_path / "home")
    os.umask(umask)


def test_a_store_is_backed_up_before_its_migration_and_that_backup_restores(stored, tmp_path):
    Database(stored.store).close()
    (backup,) = BackupFolder(stored.backups).backups()
    with contextlib.closing(
        sqlite3.connect(zipfile.ZipFile(backup.path).extract("pool.db", tmp_path))
    ) as copy:
        assert (backup.kind, copy.execute("PRAGMA user_version").fetchone()) == ("before-migration", (4,))

    first, second = (restore(Home(tmp_path / "other"), backup.path) for _ in range(2))

    assert first["held"] and 1_000_000 < int(first["next_job"]) < int(second["next_job"]) - 1_000_000 + 2
    assert first["kept"] is None and os.listdir(second["kept"]).count("pool.db") == 1


def test_a_backup_carries_every_table_and_the_config_and_only_a_few_are_kept(stored, tmp_path):
    with contextlib.closing(Database(stored.store)) as database:
        database.sql.executescript("CREATE TABLE later (x); INSERT INTO later VALUES (7)")
        (config := tmp_path / "config/hirsel/config.toml").parent.mkdir(parents=True)
        config.write_text("[pool]\nkeep_jobs = 7\n")
        paths = [back_up(stored, "automatic", 2) for _ in range(4)]
    config.unlink()

    restore(other := Home(tmp_path / "other"), paths[-1])

    assert [os.path.exists(path) for path in paths] == [False, False, True, True]
    assert config.read_text() == "[pool]\nkeep_jobs = 7\n"
    with contextlib.closing(Database(other.store)) as database:
        assert (database.value("SELECT x FROM later"), database.value("PRAGMA user_version")) == (7, VERSION)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-30], lambda data: b"", lambda data: data[:900] + data[950:]]
)
def test_a_backup_that_is_not_whole_changes_nothing(stored, spoil):
    path = Path(back_up(stored, "requested", 1))
    path.write_bytes(spoil(path.read_bytes()))

    with pytest.raises(BadRequest, match=r"damaged|cannot read"):
        restore(stored, str(path))

    assert Path(stored.store).read_bytes() == RELEASED.read_bytes()


@pytest.mark.parametrize("released", [False, True])
def test_the_store_shrinks_to_its_reserve_once_rows_are_deleted(stored, released):
    if not released:
        os.unlink(stored.store)
    with contextlib.closing(Database(stored.store)) as database:
        database.write("INSERT INTO environments VALUES (999, 'big', zeroblob(20000000))")
        database.write("DELETE FROM environments WHERE id = 999")
        assert os.path.getsize(stored.store) > 20_000_000

        list(database.shrink())
        database.keep_reserve()

        assert os.path.getsize(stored.store) < 5_000_000 and database.displacement() is None
