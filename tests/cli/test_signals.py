"""`hirsel signal`, and `--signal` before a time limit."""

import signal

import pytest

import hirsel
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.signals import parse_signal, parse_timed_signal
from rigs.pools import PYTHON, eventually

LISTENER = """
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: print("parent" if child else "child", flush=True))
if child := os.fork():
    print("ready", flush=True)
time.sleep(600)
"""


def test_a_signal_reaches_the_first_process_of_each_rank_on_every_node(lab):
    a, b = lab.pool("ab", "--cpus", "2")
    job = a.submit("-n", "3", PYTHON, "-c", LISTENER)
    lab.running(job)
    eventually(lambda: a.logs(job).count("ready") == 3)

    assert b.json("signal", job, "usr1")["signalled"] == 3

    eventually(lambda: a.logs(job).count("parent") == 3)
    assert "child" not in a.logs(job) and lab.show(job)["state"] == "running"
    b.hirsel("down", "--keep-jobs")
    lab.until_nodes(b="lost")
    assert "node b is lost, so no rank" in a.refused("signal", job, "KILL", status=125)


def test_one_task_or_all_that_run_are_signalled(home):
    home.hirsel("up", "--cpus", "3")
    with hirsel.connect(home.path) as pool:
        job = pool.submit(["sleep", "600"], array=range(3))
        eventually(lambda: len(job.tasks("running")) == 3)

        assert pool.job(f"{job.id}.1").signal(signal.SIGUSR2).signalled == 1
        assert pool.job(f"{job.id}.1").wait().reason == "was killed by SIGUSR2"
        assert job.signal("SIGHUP").signalled == 2
        job.wait()

    assert "has no rank running" in home.refused("signal", job.id, "USR1")
    assert "did you mean USR1" in home.refused("signal", job.id, "USR11")


def test_only_its_user_signals_a_job_of_a_shared_pool(team):
    team.start()
    alice, bob = team.user("alice"), team.user("bob")
    alice.until(job := alice.submit("--time", "1h", "--signal", "USR2@1m", "sleep", "600"), "running")

    assert "belongs to" in bob.refused("signal", job, "KILL")
    alice.hirsel("signal", job, "USR1")

    assert alice.ended(job)["reason"] == "was killed by SIGUSR1"


def test_the_keeper_signals_before_the_limit_and_again_before_a_later_one(home):
    job = home.submit("--time", "1h", "--signal", "USR1@30m", PYTHON, "-c", LISTENER)
    eventually(lambda: home.logs(job) == "ready\n")
    assert "signal USR1 30m before its limit" in home.hirsel("show", job).stdout

    home.hirsel("update", job, "--time", "30m0.1s")
    eventually(lambda: home.logs(job) == "ready\nparent\n")
    home.hirsel("down", "--keep-jobs")
    home.hirsel("up")
    home.hirsel("update", job, "--time", "2h")
    assert home.logs(job) == "ready\nparent\n"
    home.hirsel("update", job, "--time", "30m0.1s")

    eventually(lambda: home.logs(job) == "ready\nparent\nparent\n")
    assert "only 5m" in home.refused("update", job, "--time", "5m")


def test_a_signal_that_could_not_come_in_time_is_refused_and_a_default_gives_way(home):
    assert "give it a --time" in home.refused("submit", "--signal", "USR1@1m", "true")
    assert "that limit is only 1m" in home.refused("submit", "--signal", "USR1@1m", "--time", "60s", "true")
    home.configure('[job]\ntime = "1h"\nsignal = "TERM@5m"')

    requests = [home.show(home.submit(*words, "true"))["request"] for words in ((), ("--time", "1m"))]

    assert [(each["signal"], each["signal_before"]) for each in requests] == [("TERM", 300), (None, None)]


@pytest.mark.parametrize("text", ["USR1", "sigusr1", " SIGUSR1 ", "10", 10])
def test_a_signal_is_read_in_any_of_its_spellings(text):
    assert parse_signal(text) == signal.SIGUSR1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("USR1", "as in USR1@5m"),
        ("USR1@60", "did you mean 60s"),
        ("USR1@0", "leaves no time"),
        ("B:USR1@1m", "did you mean USR1"),
        ("0@1m", "not a signal"),
        ("99@1m", "not a signal"),
    ],
)
def test_a_wrong_signal_option_is_refused_by_name(text, message):
    with pytest.raises(BadRequest, match=message):
        parse_timed_signal(text)
