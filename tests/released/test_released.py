"""What earlier releases wrote must open whole. `write.py` adds the files for a new format."""

import asyncio
import contextlib
import json
import os
import shutil
import sqlite3
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint.threads import on_ranks
from released import sample

import hirsel
from hirsel.checkpoint import Checkpointer, PerRank, Sharded
from hirsel.controller.store import archive, snapshots
from hirsel.controller.store.database import Database
from hirsel.controller.store.migrations import VERSION, migrate
from hirsel.controller.store.notifications import NotificationStore
from hirsel.controller.telemetry.card_history import History

HERE = Path(__file__).parent
STORES, CHECKPOINTS = sorted(HERE.glob("store-*")), sorted(HERE.glob("checkpoint-*"))


def differences(then, now, at=""):
    """Where `now` does not say what `then` did. It may have more fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [d for key in then for d in differences(then[key], now.get(key, "missing"), f"{at}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [
            d for n, pair in enumerate(zip(then, now, strict=True)) for d in differences(*pair, f"{at}[{n}]")
        ]
    return [] if then == now else [f"{at}: {then!r} became {now!r}"]


def lasting(answer):
    """Less the words of reasons, which may be improved, and the paths, which go by the home."""
    if isinstance(answer, list):
        return [lasting(each) for each in answer]
    if isinstance(answer, dict):
        passing = ("reason", "log_files", "checkpoint_dir", "estimated_start")
        return {key: lasting(value) for key, value in answer.items() if key not in passing}
    return answer


def test_the_present_formats_are_kept(tmp_path):
    with Checkpointer({}, tmp_path, comm=False) as checkpoints:
        checkpoints.save(1)
    (manifest,) = tmp_path.glob("*/manifest.json")
    wanted = {f"store-{VERSION}", f"checkpoint-{json.loads(manifest.read_text())['version']}"}

    assert wanted <= {path.name for path in STORES + CHECKPOINTS}, "run tests/released/write.py"


def opened(path):
    return contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True))


def test_the_newest_store_has_the_present_schema_and_a_row_of_each_kind():
    newest, schema = HERE / f"store-{VERSION}", "SELECT name, sql FROM sqlite_master WHERE type = 'table'"
    with contextlib.closing(sqlite3.connect(":memory:")) as present, opened(newest / "pool.db") as kept:
        migrate(present, 0)
        tables = dict(kept.execute(schema))
        assert tables == dict(present.execute(schema)), "a change of the schema needs a new version"
        empty = {name for name in tables if not kept.execute(f"SELECT 1 FROM {name}").fetchone()}
    assert empty == {"ballast", "forgotten"}  # a disk's reserve, and the logs that a node is yet to delete

    with opened(newest / "snapshots/root.db") as kept:
        assert kept.execute("PRAGMA user_version").fetchone() == (snapshots.VERSION,)
    with zipfile.ZipFile(newest / "backup.zip") as backup:
        assert json.loads(backup.read(archive.MANIFEST))["format"] == archive.FORMAT


def take_notifications(store):
    """Empties the outbox, so that no pool tries to deliver it."""
    database = Database(str(store), backs_up=False)
    outbox = NotificationStore(database)
    outbox.delete(waiting := outbox.waiting())
    database.close()
    return [each.url for each in waiting]


@pytest.mark.parametrize("backup", sorted(HERE.glob("store-*/backup.zip")), ids=lambda path: path.parent.name)
def test_a_released_backup_is_restored_with_its_jobs_and_its_outbox(home, backup):
    jobs = json.loads(backup.with_name("record.json").read_text())["answers"]["jobs --all"]

    home.hirsel("restore", backup)

    assert take_notifications(home.path / "pool.db") == ["json://127.0.0.1:8000/kept"]
    home.hirsel(
        "up", "--config", backup.with_name("config.toml"), "--name", "moved", "--listen", "127.0.0.1:0"
    )
    assert [job["name"] for job in home.json("jobs", "--all")] == [job["name"] for job in jobs]


@pytest.mark.parametrize("kept", sorted(HERE.glob("store-*/readings.db")), ids=lambda path: path.parent.name)
def test_released_readings_give_the_same_chart(tmp_path, kept):
    then = json.loads(kept.with_name("record.json").read_text())["readings"]
    node = (kept.parent / "host/node-id").read_text().strip()
    cards = [SimpleNamespace(uuid=card["uuid"], index=0) for card in then["cards"]]

    with contextlib.closing(History(shutil.copy(kept, tmp_path))) as history:
        now = asyncio.run(history.of(node, cards, "hour", then["until"]))

    assert [card["leased_bytes"][:-1] for card in now["cards"]] == [x["leased_bytes"] for x in then["cards"]]


@pytest.mark.parametrize("kept", STORES, ids=lambda path: path.name)
def test_a_released_store_opens_whole_and_its_work_goes_on(home, kept):
    shutil.copytree(kept / "host", home.path / "hosts" / os.uname().nodename)
    shutil.copy(kept / "pool.db", home.path)
    if (kept / "snapshots").exists():
        shutil.copytree(kept / "snapshots", home.path / "snapshots")
        with contextlib.closing(sqlite3.connect(home.path / "pool.db")) as store, store:
            store.execute("DELETE FROM notifications")  # so that the pool does not try to deliver them
    record = json.loads((kept / "record.json").read_text())
    answers = record["answers"]
    ids = {job["name"]: job["id"] for job in answers.pop("jobs --all")}
    home.hirsel("up", "--config", kept / "config.toml", env={"CUDA_VISIBLE_DEVICES": None})

    # What ran is requeued, as after a reboot, and what waited for it follows.
    assert answers.pop(f"show {ids['running']}")["state"] == "running"
    assert answers.pop(f"show {ids['queued']}")["state"] == "queued"
    again, queued = home.ended(ids["running"]), home.ended(ids["queued"])
    assert (again["state"], again["attempt"], queued["state"]) == ("succeeded", 2, "succeeded")
    used = answers.pop("usage --since 3650d")["users"]
    now = {each["user"]: each["gpu_hours"] for each in home.json("usage", "--since", "3650d")["users"]}
    assert used and all(now[each["user"]] >= each["gpu_hours"] > 0 for each in used)
    offerings = {each["name"]: each for each in home.json("offerings")}
    for each in answers.pop("offerings"):
        held_by_leases = each["name"] in {lease["offering"] for lease in answers["leases"]}
        counts = ("max", "nodes", *([] if held_by_leases else ["used"]))
        assert not differences({k: v for k, v in each.items() if k not in counts}, offerings[each["name"]])
    if audited := answers.pop(words := "audit --since 3650d", None):
        assert not differences(audited, home.json(*words.split())[: len(audited)])
    if "notifying" in ids:  # its notification was deleted above, and so no longer fails
        answers[f"show {ids['notifying']}"]["notify"]["problems"] = []
    for user in answers.get("user list", ()):
        del user["jobs"]  # two have ended since
    for words, answer in answers.items():
        assert not differences(lasting(answer), home.json(*words.split()), words)
    assert [job["id"] for job in home.json("jobs", "--all")] == list(ids.values())
    assert [node["name"] for node in home.status()["nodes"]] == ["first", "second"]

    logs = {name: home.logs(ids[name]) for name in ("succeeded", "failed", "running", "queued")}
    assert logs == {
        "succeeded": "hello\n",
        "failed": "broken\n" * 2,
        "running": "started\n",
        "queued": "hello\n",
    }
    with hirsel.connect(home.path) as pool:
        pool.job(ids["held"]).resume()
        assert pool.job(ids["held"]).wait(60).state == "succeeded"
        assert pool.job(f"{ids['held']}.1").logs() == "two words\n"
        if "held sweep" in ids:
            pool.job(ids["held sweep"]).resume()
            assert pool.job(ids["held sweep"]).wait(60).state == "succeeded"
            losses = [row["values"]["loss"] for row in home.json("results", ids["held sweep"])]
            assert losses == [8.1, 8.2, 64.1, 64.2]
            steps = home.hirsel("slurm", "sacct", "-j", ids["batch"], "-nPo", "JobName,State").stdout
            assert steps.split() == ["batch|COMPLETED", "batch|COMPLETED", "true|COMPLETED"]
            pool.job(ids["held snapshot"]).resume()
            assert pool.job(ids["held snapshot"]).wait(60).state == "succeeded"
            assert home.logs(ids["held snapshot"]) == "as submitted\n"
        assert int(pool.submit(["true"]).id) == len(ids) + 1
    bearer = {"HIRSEL_POOL": str(home.path), "HIRSEL_TOKEN": record["token"]}
    home.hirsel("jobs", env=bearer)
    home.hirsel("token", "revoke", answers["token list"][0]["id"])
    home.refused("jobs", env=bearer)
    leases = answers["leases"]
    assert home.json("lease", "--offering", "1GB", "--holder", "new")["id"] == f"L{len(leases) + 2}"
    home.hirsel("release", *(lease["id"] for lease in leases))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("kept", CHECKPOINTS, ids=lambda path: path.name)
def test_a_released_checkpoint_resumes_at_any_rank_count(tmp_path, kept, ranks):
    folder = shutil.copytree(kept, tmp_path / "run")

    def resume(comm):
        rows = sample.rows_of(comm.rank, ranks)
        field = np.zeros_like(sample.FIELD[rows])
        state = {
            "plain": None,
            "arrays": {name: np.zeros_like(array) for name, array in sample.arrays().items()},
            "object": sample.Counter(0),
            "generator": np.random.default_rng(),
            "field": Sharded(field, global_shape=sample.FIELD.shape, offset=(rows.start, 0)),
            "own": PerRank(None, resize=lambda old, rank, ranks: old),
        }
        with Checkpointer(state, folder, comm=comm) as checkpoints:
            resumed = checkpoints.maybe_resume()

        assert (resumed.step, resumed.ranks) == (sample.STEP, 2)
        assert repr(state["plain"]) == repr(sample.PLAIN) and state["object"].count == 42
        np.testing.assert_equal(state["arrays"], sample.arrays())
        np.testing.assert_equal(field, sample.FIELD[rows])
        assert state["generator"].bit_generator.state == np.random.default_rng(5).bit_generator.state
        return state["own"].value

    both = [sample.own_value(0), sample.own_value(1)]
    assert on_ranks(ranks, resume) == (both if ranks == 2 else [both] * ranks)


@pytest.mark.parametrize("kept", CHECKPOINTS, ids=lambda path: path.name)
def test_a_released_checkpoint_verifies(home, kept):
    assert "damaged" not in home.hirsel("checkpoint", "verify", kept).stdout
