"""Nothing is lost when controller, keeper or machine goes away, and nothing runs twice."""

import random
import signal
import subprocess
import threading

import msgspec
import pytest

import hirsel
from hirsel.node.keeper.journal import Began, Opened
from hirsel.node.launch import protocol
from rigs.pools import alive, end_tagged, eventually, kill, text_of


def test_jobs_run_on_through_a_kill_and_keep_their_true_status(home, new_gate):
    home.hirsel("up", "--cpus", "2")
    gates = new_gate(), new_gate()
    jobs = [home.submit("sh", "-c", f"echo start >> {n}; {gates[n].shell}; exit {40 + n}") for n in (0, 1)]
    pids = [home.until(job, "running")["ranks"][0]["pid"] for job in jobs]
    queued = home.submit("--cpus", "2", "true")

    kill(home.controller_pid())
    gates[0].open()
    eventually(lambda: not alive(pids[0]))
    home.hirsel("up")

    assert home.show(jobs[0])["exit_code"] == 40
    assert home.show(jobs[1])["ranks"][0]["pid"] == pids[1]
    assert home.node()["leased_cpus"] == 1 and home.show(queued)["state"] == "queued"
    gates[1].open()
    assert home.ended(jobs[1])["exit_code"] == 41 and home.ended(queued)["state"] == "succeeded"
    assert [(home.folder / n).read_text() for n in "01"] == ["start\n"] * 2


def test_short_jobs_behind_a_long_one_run_once_and_in_turn_across_a_kill(home, gate):
    home.hirsel("up", "--cpus", "1")
    turns = home.folder / "turns"
    with hirsel.connect(home.path, start=False) as pool:
        waits = [gate.shell if number == 40 else ":" for number in range(80)]
        lines = [f"echo {n} >> turns; {wait}; echo {n} >> turns" for n, wait in enumerate(waits)]
        jobs = [pool.submit(["sh", "-c", line], cwd=home.folder) for line in lines]
        eventually(lambda: "40" in text_of(turns).split())
        kill(home.controller_pid())
        home.hirsel("up", "--cpus", "1")
        assert home.node()["leased_cpus"] == 1
        gate.open()

        assert {(job.state, job.attempt) for job in pool.wait(jobs)} == {("succeeded", 1)}
    written = list(map(int, turns.read_text().split()))
    assert written[::2] == written[1::2] and sorted(written[::2]) == list(range(80))
    assert home.node()["leased_cpus"] == 0


def test_forcing_the_pool_down_amid_short_jobs_cancels_none_that_only_waited(home):
    home.hirsel("up", "--cpus", "1")
    with hirsel.connect(home.path, start=False) as pool:
        first = pool.submit(["sleep", "1000"])
        jobs = [pool.submit(["true"]) for _ in range(300)]
        first.cancel(grace=0)
        jobs[20].wait()

        assert len(pool.request("POST", "/v1/down", {"force": True})["cancelled"]) <= 1


def test_an_exit_is_kept_even_after_its_keeper_has_gone_too(home, gate):
    job = home.submit("sh", "-c", f"{gate.shell}; exit 9")
    pid = home.until(job, "running")["ranks"][0]["pid"]
    kill(home.controller_pid())
    gate.open()
    eventually(lambda: not alive(pid))
    kill(home.processes("node.keeper")[0].pid, signal.SIGTERM)

    home.hirsel("up")

    assert (home.show(job)["exit_code"], home.show(job)["attempt"]) == (9, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_attached_run_reconnects_with_no_byte_lost_or_repeated(home, number):
    with home.start("run", "sh", "-c", "cat; exit 6", stdin=subprocess.PIPE) as run:
        print("before", file=run.stdin, flush=True)
        assert run.stdout.readline() == "before\n"
        kill(home.controller_pid(), number)
        print("meanwhile", file=run.stdin, flush=True)
        if number == signal.SIGTERM:  # it was stopped on purpose, so starting it is not the run's business
            eventually(lambda: "lost the controller" in run.stderr.readline())
            home.hirsel("up")
        assert run.stdout.readline() == "meanwhile\n"
        output, _ = run.communicate("after\n")

    assert (output, run.returncode) == ("after\n", 6)


def test_every_job_whose_id_was_given_runs_exactly_once_through_repeated_kills(home, monkeypatch):
    for name, value in home.env.items():
        monkeypatch.setenv(name, value)
    pool, given, stop, chance = hirsel.connect(), [], threading.Event(), random.Random(7)

    def submit():
        while not stop.is_set():
            script = "echo $HIRSEL_JOB_ID.{index} >> ran"
            given.append(pool.submit(["sh", "-c", script], cwd=home.folder, array=range(5)))

    submitter = threading.Thread(target=submit)
    submitter.start()
    for _ in range(4):
        enough = len(given) + chance.randint(3, 20)
        eventually(lambda enough=enough: len(given) >= enough)
        kill(pool.status()["controller"]["pid"])
    stop.set()
    submitter.join()

    assert {job.state for job in pool.wait(given)} == {"succeeded"}
    expected = [f"{job.id}.{index}" for job in given for index in range(5)]
    assert sorted((home.folder / "ran").read_text().split()) == sorted(expected)


def test_when_the_keeper_dies_its_ranks_are_ended_before_they_are_requeued(home, gate):
    # The lock is held by a descendant that has left the rank's session.
    script = f'setsid flock -n lock sh -c "echo $HIRSEL_ATTEMPT >> held; {gate.shell}" & wait $!'
    job = home.submit("--cpus", "0.5", "sh", "-c", script)
    once = home.submit("--cpus", "0.5", "--no-requeue", *gate.command)
    pid = home.until(once, "running")["ranks"][0]["pid"]
    text_of(home.folder / "held")

    kill(home.processes("node.keeper")[0].pid)

    eventually(lambda: text_of(home.folder / "held") == "1\n2")
    assert not alive(pid) and "keeper died" in home.ended(once)["reason"]
    gate.open()
    assert home.ended(job)["state"] == "succeeded"


@pytest.mark.parametrize("rebooted", [True, False])
def test_a_reused_pid_is_not_mistaken_for_a_job(home, gate, rebooted):
    home.hirsel("up", "--cpus", "2")
    again, once = home.submit(*gate.command), home.submit("--no-requeue", *gate.command)
    for job in (again, once):
        home.until(job, "running")
    for process in [*home.processes("daemon"), *home.processes("node.keeper")]:
        kill(process.pid)
    end_tagged(home.tag)
    with subprocess.Popen(gate.command, start_new_session=True) as innocent:
        try:
            journal = next(home.path.glob("hosts/*/keeper.journal"))
            journal.write_bytes(_with_pid(journal.read_bytes(), innocent.pid, rebooted))

            home.hirsel("up")

            assert home.until(again, "running", attempt=2)["ranks"][0]["pid"] != innocent.pid
            assert home.show(once)["state"] == "failed"
            assert ("rebooted" if rebooted else "keeper died") in home.show(once)["reason"]
            home.hirsel("down", "--force")
            assert innocent.poll() is None
        finally:
            gate.open()


def _with_pid(journal, pid, rebooted):
    """After a reboot even the time of birth may match."""
    with open(f"/proc/{pid}/stat") as file:
        birth = int(file.read().split()[21])
    entries = []
    for frame in protocol.take_frames(bytearray(journal)):
        entries += msgspec.msgpack.decode(frame, type=list[Opened | Began])
    for entry in entries:
        if isinstance(entry, Began):
            entry.started.pid = pid
            entry.birth = birth if rebooted else entry.birth
        elif rebooted:
            entry.boot = "an earlier boot"
    return protocol.frame(entries)


def test_a_machine_that_shuts_down_requeues_a_job_that_exits_with_0(home, gate):
    job = home.submit("sh", "-c", f"trap 'exit 0' TERM; echo >> ready; {gate.shell}")
    text_of(home.folder / "ready")

    for process in [*home.processes("daemon"), *home.processes("node.keeper")]:
        kill(process.pid, signal.SIGTERM)
    home.hirsel("up")

    assert "shut down" in home.until(job, "running", attempt=2)["attempts"][0]["reason"]
