"""A pool of the latest release is upgraded one machine at a time, as the manual says, while its jobs run."""

import hashlib
import socket

import pytest

from rigs.installs import Install
from rigs.pools import alive, eventually

TRAIN = """
import os, sys, time, numpy
from hirsel.checkpoint import Checkpointer

total = numpy.zeros(1)
with Checkpointer({"total": total}, every=1) as checkpoints:
    for step in checkpoints.steps(int(sys.argv[1])):
        while step == 2 and not os.path.exists(sys.argv[2]):
            time.sleep(0.05)
        print("step", step)
        total += 1
print("total", total[0])
"""


def keeper_of(home):
    keepers = home.processes("node.keeper")
    return keepers[0].pid if len(keepers) == 1 else None


def restart(home):
    home.hirsel("down", "--keep-jobs")
    home.hirsel("up")


def pids_of(home, job):
    def started():
        pids = [rank["pid"] for rank in home.until(job, "running")["ranks"]]
        return all(pids) and pids

    return eventually(started)


@pytest.mark.timeout(400)
def test_nothing_ends_and_all_that_was_stored_works(tmp_path, new_home, gate, released_wheel, built_wheel):
    installs = [Install(tmp_path / f"{name}-venv", released_wheel) for name in "ab"]
    a, b = (install.home(new_home, name) for install, name in zip(installs, "ab", strict=True))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    machine = ("--cpus", "6", "--simulate", "t4:2")
    a.hirsel("up", "--name", "a", "--listen", address, *machine)
    b.hirsel("join", a.hirsel("invite").stdout.strip(), "--name", "b", *machine)
    token = a.hirsel("token", "create").stdout.strip()
    laptops = [
        Install(tmp_path / "laptop-venv", released_wheel).home(new_home, "old-laptop"),
        new_home("new-laptop"),
    ]
    lease = a.json("lease", "--offering", "gpu", "--holder", "render", "--node", "b")["id"]
    a.hirsel("wait", finished := a.submit("--on", "b", "python", "-c", TRAIN, 2, gate.path))
    waits = f"echo before; {gate.shell}; echo after"
    running = [
        a.submit("--on", "a", "--gpu", "2", "--no-requeue", "sh", "-c", waits),
        a.submit("--on", "b", "--gpu", "1", "python", "-c", TRAIN, 4, gate.path),
        a.submit("-n", "2", "--nodes", "2", "sh", "-c", waits),
        a.submit("--on", "b", *gate.command),
    ]
    queued = [
        a.submit("--gpu", "1", "echo", "queued"),
        a.submit("--after", running[2], "--array", "0-3", "echo", "{index}"),
    ]
    pids = [pid for job in running for pid in pids_of(a, job)]
    keepers = {home: keeper_of(home) for home in (a, b)}

    def check_the_pool_works():
        eventually(lambda: [node["state"] for node in a.status()["nodes"]] == ["up", "up"])
        for home in (a, b):
            said = home.hirsel("run", "--each-node", "printenv", "HIRSEL_NODE").stdout
            assert sorted(said.splitlines()) == ["[0] a", "[1] b"]
        for laptop in laptops:
            assert laptop.hirsel("run", "echo", "far", env={"HIRSEL_TOKEN": token}).stdout == "far\n"
        assert all(map(alive, pids)) and {home: keeper_of(home) for home in keepers} == keepers
        assert [job["state"] for job in a.json("jobs")] == ["running"] * 4 + ["queued"] * 2
        assert a.logs(finished) == "step 0\nstep 1\ntotal 2.0\n"
        assert [each["id"] for each in a.json("leases")] == [lease]

    for home, install in zip((a, b), installs, strict=True):
        before = _digest(install)
        install.upgrade(built_wheel)
        assert _digest(install) != before, "the release is to differ from this tree"
        check_the_pool_works()
        restart(home)
        check_the_pool_works()
        if home is a:
            assert "node b runs an earlier release" in a.refused("signal", running[2], "CONT")
            assert "node b runs an earlier release" in a.refused("exec", running[1], "true")

    a.hirsel("cancel", running.pop())
    gate.open()
    a.hirsel("wait", *running, *queued)
    assert [a.show(job)["attempt"] for job in running] == [1, 1, 1]
    assert a.logs(running[0]) == "before\nafter\n" and a.logs(running[1]).endswith("step 3\ntotal 4.0\n")
    assert (a.logs(queued[0]), a.logs(f"{queued[1]}.3")) == ("queued\n", "3\n")
    eventually(lambda: all(keeper_of(home) not in (None, old) for home, old in keepers.items()))
    resumed = a.hirsel("run", "--resume-from", running[1], "python", "-c", TRAIN, 5, gate.path)
    assert resumed.stdout == "step 4\ntotal 5.0\n"
    a.hirsel("release", lease)
    a.hirsel("run", "-n", "4", "--gpu", "1", "true")


def test_only_an_option_that_an_old_keeper_cannot_honour_keeps_a_job_from_it(
    tmp_path, new_home, gate, released_wheel, built_wheel
):
    install = Install(tmp_path / "venv", released_wheel)
    home = install.home(new_home, "a")
    home.hirsel("up", "--cpus", "4")
    held = home.submit("sh", "-c", f"trap 'echo heard' USR1; echo ready; {gate.shell}")
    eventually(lambda: home.logs(held))
    install.upgrade(built_wheel)
    timed = ("--time", "10m", "--signal", "USR1@599s", "sleep", "600")
    assert "unknown option 'signal'" in home.refused("submit", *timed)
    assert "controller is of an earlier release" in home.refused("exec", held, "true")
    restart(home)
    assert "started by an earlier release" in home.refused("exec", held, "true")

    job, grid = home.submit(*timed), home.submit("--grid", "a=1", "echo", "{a}")

    assert home.hirsel("run", "sh", "-c", "echo $PPID").stdout == f"{keeper_of(home)}\n"
    assert "--signal needs a keeper of a newer release" in home.show(job)["reason"]
    home.hirsel("signal", held, "USR1")
    eventually(lambda: home.logs(held) == "ready\nheard\n")
    gate.open()
    assert home.ended(job)["reason"] == "was killed by SIGUSR1"
    assert home.ended(grid)["state"] == "succeeded" and home.logs(f"{grid}.0") == "1\n"


def _digest(install):
    sources = sorted(install.bin.parent.glob("lib/python*/site-packages/hirsel/**/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def test_no_job_is_disturbed_while_an_idle_keeper_is_replaced(
    tmp_path, new_home, gate, released_wheel, built_wheel
):
    install = Install(tmp_path / "venv", released_wheel)
    home = install.home(new_home, "a")
    home.hirsel("up", "--cpus", "4")
    home.until(home.submit(*gate.command), "running")
    old = keeper_of(home)
    install.upgrade(built_wheel)
    restart(home)
    gate.open()
    steady = """
import hirsel, sys
with hirsel.connect() as pool:
    while True:
        job = pool.submit(["sh", "-c", "echo $PPID"], no_requeue=True)
        assert (ended := job.wait()).state == "succeeded", ended
        if job.logs().strip() != sys.argv[1]:
            break
"""

    home.execute("python", "-c", steady, old)

    assert not alive(old) and keeper_of(home)
    assert home.log().count(" joined") == 2, "the link to the controller is to stay up"
