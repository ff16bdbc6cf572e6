"""A job on one node has its checkpoints copied to another, and carries on there when its node is lost."""

import logging
import threading
from types import SimpleNamespace

import pytest
from checkpoint.folders import steps_in
from checkpoint.launching import TESTS

from hirsel.checkpoint.format.names import Generation
from hirsel.checkpoint.storage.replicas import Replicator
from hirsel.checkpoint.storage.sources import Folder
from hirsel.home.users import USERS_FOLDER
from hirsel.model.errors import HirselError
from rigs.pools import PYTHON, eventually
from rigs.team import UIDS

ENV = {"PYTHONPATH": str(TESTS)}
PROGRAM = """
import os, sys, time
import numpy as np
from hirsel.checkpoint import Checkpointer
copies, waits = map(int, sys.argv[1:3])
state = {"weights": np.zeros(700_000)}  # more than one message holds
folder = os.path.join(os.environ["HIRSEL_CHECKPOINT_DIR"], *sys.argv[3:])
with Checkpointer(state, folder, every=1, keep=2, copies=copies) as checkpoints:
    for step in checkpoints.steps(5):
        if waits and step == 3 and not checkpoints.resumed:
            print(os.environ["HIRSEL_NODE"], os.environ["HIRSEL_CHECKPOINT_ACCESS"], flush=True)
            time.sleep(600)
        state["weights"] += np.arange(700_000)
print(os.environ["HIRSEL_NODE"])
assert (state["weights"] == 5 * np.arange(700_000)).all()
"""
TRAIN = (PYTHON, "-c", PROGRAM)


def held(home, job, within="."):
    """The steps of the job's checkpoints that have a manifest on this node."""
    folders = home.path.glob(f"checkpoints/{job}-*")
    found = (each for folder in folders for each in folder.glob(f"{within}/*/manifest.json"))
    return sorted(int(each.parent.name.split("-")[2]) for each in found)


def test_it_is_copied_only_where_it_may_run_and_carries_on_there(lab):
    a, b, c = lab.pool("abc", "--cpus", "1", requeue_after=8)

    def run(*words):
        a.hirsel("wait", job := a.submit(*words, env=ENV))
        return job

    job = run("--on", "b,c", *TRAIN, 2, 0, "inner")
    assert held(b, job, "inner")[-1] == held(c, job, "inner")[-1] == 5 and not held(a, job, "inner")
    assert all(len(held(home, job, "inner")) <= 2 for home in (b, c))
    for job in run("--on", "b", *TRAIN, 2, 0), run(*TRAIN, 1, 0):
        assert sorted(held(home, job) for home in (a, b, c)) == [[], [], [4, 5]]
    run("--checkpoint-dir", shared := lab.head.folder / "shared", *TRAIN, 2, 0)
    assert steps_in(shared) == [4, 5]

    job = a.submit("--exclude", "a", *TRAIN, 2, 1, env=ENV)
    name, access = eventually(lambda: a.logs(job)).split()
    lost, other = (b, c) if name == "b" else (c, b)
    eventually(lambda: 3 in held(other, job))
    ticket, key, _ = access.split(":")
    with lab.api() as pool:
        route = f"/v1/attempts/{ticket}/checkpoints"
        target = pool.request("POST", f"{route}/target", {"key": key})["node"]["id"]
        with pytest.raises(HirselError, match="not a checkpoint's"):
            pool.request("POST", f"{route}/copy", {"key": key, "node": target, "name": "../x", "size": 1})
        with pytest.raises(HirselError, match="may not run on that node"):
            pool.request("POST", f"{route}/copy", {"key": key, "node": "none", "name": "x"})
    lost.host.kill_everything()
    lab.until_nodes(**{name: "lost"})
    a.hirsel("node", "dead", name)

    view = lab.ended(job)
    assert view["state"] == "succeeded", a.hirsel("logs", job).stderr
    assert [each["resumed_step"] for each in view["attempts"]] == [None, 3] and not held(a, job)


def test_a_copy_is_found_on_a_node_where_the_job_never_ran(lab):
    a, b, c = lab.pool("abc", "--cpus", "1")
    a.hirsel("wait", job := a.submit("--on", "b,c", *TRAIN, 2, 0, env=ENV))
    name = a.logs(job).strip()
    {"b": b, "c": c}[name].host.kill_everything()
    lab.until_nodes(**{name: "lost"})
    a.hirsel("node", "dead", name)

    a.hirsel("wait", heir := a.submit("--on", "a", "--resume-from", job, *TRAIN, 2, 0, env=ENV))

    assert lab.show(heir)["attempts"][0]["resumed_step"] == 5


def test_in_a_shared_pool_the_copy_is_the_users_own_where_they_never_ran(team):
    machines = team.start(), team.join("b")

    done = team.user("alice").hirsel("run", *TRAIN, 2, 0, cwd="/")

    assert "could not be copied" not in done.stderr
    for machine in machines:
        (manifest,) = machine.host.seen_here(USERS_FOLDER).glob(
            "*/alice/checkpoints/*/*-step-5-*/manifest.json"
        )
        assert manifest.stat().st_uid == UIDS["alice"]


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_copy_is_logged_only_once_its_manifest_is_sent(tmp_path, caplog, abandoned):
    generation, sent = Generation(1, 1, "0123abcd", 7), []
    copying, may_go_on, is_over = threading.Event(), threading.Event(), threading.Event()
    (tmp_path / generation.name).mkdir()
    for name in ("manifest.json", "rank-00000.safetensors"):
        (tmp_path / generation.name / name).write_text("x")

    def ask(route, _, name, **fields):
        if route == "/copy":
            sent.append(name)
            copying.set()
            may_go_on.wait(60)
        return {"node": {"id": "b", "name": "b", "problem": None, "files": {}}}

    caplog.set_level(logging.INFO, "hirsel.checkpoint")
    pool, folder = SimpleNamespace(ask=ask), Folder(str(tmp_path))
    replicator = Replicator(pool, folder, generation.run, 1, 3, lambda _: is_over.set())
    replicator.offer(generation)
    assert copying.wait(60) and replicator.defers_removal(generation)
    if abandoned:
        replicator.close(0)
    may_go_on.set()
    assert is_over.wait(60)
    replicator.close(60)
    assert sent[-1].endswith("manifest.json") == ("has a copy on node b" in caplog.text) == (not abandoned)
