"""Agents, controllers, machines and networks fail. No job ends needlessly, or runs twice at once."""

import contextlib
import glob
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from rigs.needs import need
from rigs.pools import PYTHON, alive, eventually, kill

# A rank that runs at all leaves a line, and all attempts append to one file, so its order is the truth.
RECORDER = """
import os, signal, sys, time
record, gate = sys.argv[1:]
file = os.open(record, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while True:
    os.write(file, f"{os.environ['HIRSEL_ATTEMPT']} {time.monotonic()}\\n".encode())
    if os.path.exists(gate):
        break
    time.sleep(0.02)
"""


class Recorded:
    """A job that records when each of its attempts ran."""

    def __init__(self, lab, gate, *options):
        self._lab, self._record = lab, lab.head.folder / f"record-{os.urandom(4).hex()}"
        self._record.touch()
        self.id = lab.head.submit(*options, PYTHON, "-ISc", RECORDER, self._record, gate.path)
        self.pids = {rank["node"]: rank["pid"] for rank in lab.running(self.id)["ranks"]}
        self.until_it_runs()

    def lines(self):
        lines = self._record.read_text().split("\n")[:-1]
        return [(int(attempt), float(at)) for attempt, at in map(str.split, lines)]

    def until_it_runs(self, attempt=1):
        """When that attempt next recorded itself."""
        known = len(self.lines())
        return eventually(lambda: next((at for n, at in self.lines()[known:] if n == attempt), None))

    def began(self, attempt):
        return eventually(lambda: next((at for n, at in self.lines() if n == attempt), None))

    def frozen_on(self, node):
        return psutil.Process(self.pids[node]).status() == psutil.STATUS_STOPPED

    def succeeds(self, attempts):
        view = self._lab.ended(self.id)
        assert (view["state"], view["attempt"]) == ("succeeded", attempts), view["reason"]
        order = [attempt for attempt, _ in self.lines()]
        assert order == sorted(order), "two attempts overlapped"
        return view


def started_off_the_controller(lab, gate, *options):
    """Its next attempt is free to go to the controller's node."""
    lab.head.hirsel("node", "drain", "a")
    job = Recorded(lab, gate, *options)
    lab.head.hirsel("node", "resume", "a")
    return job


def kill_agent(lab, name):
    kill(lab.nodes()[name]["agent_pid"])
    lab.until_nodes(**{name: "lost"})


def test_no_job_ends_when_an_agent_or_the_controller_is_killed_or_restarted(lab, new_gate):
    a, b = lab.pool("ab", "--cpus", "2")
    gate, early = new_gate(), new_gate()
    gang = Recorded(lab, gate, "--each-node")
    short = a.submit("--on", "b", "sh", "-c", f"{early.shell}; echo last words; exit 9")
    pid = lab.running(short)["ranks"][0]["pid"]

    kill_agent(lab, "b")
    assert "b" in lab.show(short)["reason"].split()
    early.open()
    eventually(lambda: not alive(pid))
    b.hirsel("join", lab.invitation)
    assert lab.ended(short)["exit_code"] == 9 and a.logs(short) == "last words\n"

    kill(a.controller_pid())
    a.hirsel("up")
    with lab.api() as pool:
        assert pool.job(short).logs() == "last words\n"  # asked before the node is back
    for machine in (a, b):
        machine.hirsel("down", "--keep-jobs")
    for machine in (a, b):
        machine.hirsel("up")

    assert all(map(alive, gang.pids.values()))
    gate.open()
    gang.succeeds(attempts=1)


def test_a_silent_node_is_lost_within_30_s_and_declaring_it_dead_requeues_at_once(lab, gate):
    a, b = lab.pool("ab", "--cpus", "2")
    job = started_off_the_controller(lab, gate)
    once = Recorded(lab, gate, "--on", "b", "--no-requeue")
    assert "is answering" in a.refused("node", "dead", "b")

    lab.network.partition([b.host])
    b.host.kill_everything()
    lab.until_nodes(timeout=30, b="lost")

    assert (lab.show(job.id)["state"], lab.show(job.id)["attempt"]) == ("running", 1)
    assert "hirsel node dead b" in a.refused("node", "remove", "b")
    a.hirsel("node", "dead", "b")
    job.until_it_runs(attempt=2)
    assert lab.ended(once.id)["reason"] == "node b was declared dead; it has --no-requeue"
    gate.open()
    assert job.succeeds(attempts=2)["ranks"][0]["node"] == "a"


def test_after_a_partition_the_old_attempt_is_frozen_before_the_new_starts_and_then_killed(lab, gate):
    _, b = lab.pool("ab", "--cpus", "2", requeue_after=4)
    job = started_off_the_controller(lab, gate)
    once = Recorded(lab, gate, "--on", "b", "--no-requeue")
    local = Recorded(lab, gate, "--on", "a")

    lab.network.partition([b.host])
    job.until_it_runs(attempt=2)

    assert job.frozen_on("b")
    once.until_it_runs()
    lab.network.heal()
    eventually(lambda: not alive(job.pids["b"]))
    gate.open()
    assert job.succeeds(attempts=2)["attempts"][0]["reason"] == "node b was lost"
    once.succeeds(attempts=1)
    local.succeeds(attempts=1)


def test_a_keeper_freezes_by_itself_and_thaws_an_attempt_that_is_still_current(lab, gate):
    a, b = lab.pool("ab", "--cpus", "2", requeue_after=4)
    job = Recorded(lab, gate, "--each-node")
    agent = lab.nodes()["b"]["agent_pid"]
    rank = next(each["rank"] for each in lab.show(job.id)["ranks"] if each["node"] == "b")
    client = a.start("exec", job.id, "--rank", rank, "sh", "-c", "echo $$; exec sleep 600")
    job.pids["exec"] = int(client.stdout.readline())
    client.send_signal(signal.SIGSTOP)  # or it would start the controller again

    kill(a.controller_pid())
    kill(agent)
    eventually(lambda: job.frozen_on("b") and job.frozen_on("exec"))

    assert not job.frozen_on("a")
    os.kill(job.pids["b"], signal.SIGCONT)
    eventually(lambda: job.frozen_on("b"))
    service = b.start("up", "--foreground")
    assert "trying again" in "".join(service.stderr.readline() for _ in range(2))
    assert job.frozen_on("b")
    a.hirsel("up")
    eventually(lambda: not job.frozen_on("b") and not job.frozen_on("exec"))
    gate.open()
    job.succeeds(attempts=1)
    assert not alive(job.pids["exec"])


def test_a_worker_in_a_session_of_its_own_dies_with_the_agent_and_the_keeper(lab):
    a, _ = lab.pool("ab", "--cpus", "1", requeue_after=4)
    job = a.submit("--on", "b", "sh", "-c", "setsid sleep 600 & wait")
    leader = psutil.Process(lab.running(job)["ranks"][0]["pid"])
    (worker,), keeper = eventually(leader.children), leader.ppid()

    def armed_sockets():
        with contextlib.suppress(OSError):  # a descriptor was closed meanwhile
            texts = [path.read_text() for path in Path(f"/proc/{keeper}/fdinfo").iterdir()]
            return sum(bool(int(text.split()[3], 8) & os.O_ASYNC) for text in texts)

    eventually(lambda: armed_sockets() == 4)
    kill(lab.nodes()["b"]["agent_pid"])
    assert alive(worker.pid)
    kill(keeper)

    eventually(lambda: not alive(worker.pid) and not alive(leader.pid))


@pytest.mark.parametrize("break_", ["pause", "restart"])
def test_the_controller_starts_its_wait_again_after_its_own_break(lab, gate, break_):
    a, _, _ = lab.pool("abc", "--cpus", "1", requeue_after=6)
    witness = Recorded(lab, gate, "--on", "c")
    job = started_off_the_controller(lab, gate)
    controller = a.controller_pid()
    kill_agent(lab, "b")

    os.kill(controller, signal.SIGSTOP if break_ == "pause" else signal.SIGKILL)
    eventually(lambda: witness.frozen_on("c"))
    back_at = time.monotonic()
    if break_ == "pause":
        os.kill(controller, signal.SIGCONT)
    else:
        a.hirsel("up")

    assert job.began(attempt=2) - back_at > 6 + 3
    witness.until_it_runs()
    gate.open()
    job.succeeds(attempts=2)
    witness.succeeds(attempts=1)


def test_a_gang_whose_peers_crash_with_a_lost_node_spends_no_retry(lab, new_gate):
    a, b, c = lab.pool("abc", "--cpus", "1", requeue_after=4)
    crash = new_gate()
    a.hirsel("node", "drain", "c")
    job = a.submit("-n", "2", "--retries", "1", "sh", "-c", f"{crash.shell}; [ $HIRSEL_ATTEMPT = 3 ]")
    lab.running(job)
    c.hirsel("node", "resume", "c")

    b.host.kill_everything()
    crash.open()

    view = lab.ended(job)
    assert view["state"] == "succeeded"
    first, second, _ = view["attempts"]
    assert first["reason"] == "node b was lost" and "failed first" in second["reason"]
    assert sorted(second["nodes"]) == ["a", "c"]


def test_a_node_that_reboots_has_its_jobs_requeued_as_soon_as_it_is_back(lab, gate):
    _, b = lab.pool("ab")
    job = Recorded(lab, gate, "--each-node", "--grace", "0")

    b.host.kill_everything()
    b.hirsel("up")

    job.until_it_runs(attempt=2)
    gate.open()
    assert len(job.succeeds(attempts=2)["ranks"]) == 2


def test_a_node_removed_while_cut_off_ends_its_frozen_ranks_on_contact(lab, gate):
    a, b = lab.pool("ab", "--cpus", "1", requeue_after=4)
    job = started_off_the_controller(lab, gate, "--grace", "1h")
    lab.network.partition([b.host])
    job.until_it_runs(attempt=2)
    a.hirsel("node", "remove", "b")

    lab.network.heal()

    eventually(lambda: not b.host.pids())
    gate.open()
    job.succeeds(attempts=2)


def test_the_ranks_of_a_killed_keeper_are_ended_even_with_no_controller_in_reach(lab, gate):
    a, b = lab.pool("ab", "--cpus", "1")
    job = started_off_the_controller(lab, gate)
    a.hirsel("down", "--keep-jobs")
    eventually(lambda: "trying again" in b.log())

    kill(b.processes("node.keeper")[0].pid)

    eventually(lambda: not alive(job.pids["b"]))
    a.hirsel("up")
    job.until_it_runs(attempt=2)
    gate.open()
    job.succeeds(attempts=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_ranks_stop_in_time_when_their_node_has_neither_agent_nor_keeper(lab, gate, number):
    _, b = lab.pool("ab", "--cpus", "1", requeue_after=2)
    job = started_off_the_controller(lab, gate)

    for process in (*b.processes("daemon"), *b.processes("node.keeper")):
        process.send_signal(number)

    job.until_it_runs(attempt=2)
    assert not alive(job.pids["b"]) if number == signal.SIGKILL else job.frozen_on("b")
    gate.open()
    job.succeeds(attempts=2)


def test_clocks_may_differ_by_years(lab, new_gate):
    libraries = glob.glob("/usr/lib*/**/faketime/libfaketimeMT.so.1") + glob.glob(
        "/usr/lib*/faketime/*MT.so.1"
    )
    need(libraries, "needs libfaketime")
    a = lab.start("--cpus", "1")
    for name, offset in (("b", "+400d"), ("c", "-400d")):
        machine = lab.machine(name)
        clock = {"LD_PRELOAD": libraries[0], "FAKETIME": offset, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        assert abs(int(machine.execute("date", "+%s", env=clock).stdout) - time.time()) > 399 * 86400
        machine.hirsel("join", lab.invitation, "--cpus", "1", env=clock)
    gates, began = {"b": new_gate(), "c": new_gate()}, time.time()
    a.hirsel("node", "drain", "a")
    script = f"if [ $HIRSEL_NODE = b ]; then {gates['b'].shell}; else {gates['c'].shell}; sleep 3; fi; exit 1"
    job = a.submit("-n", "2", "sh", "-c", script)
    pids = {rank["node"]: rank["pid"] for rank in lab.running(job)["ranks"]}

    # With no controller to stop the second rank, only the times of the two exits tell which came first.
    a.hirsel("down", "--keep-jobs")
    for name, gate in gates.items():
        gate.open()
        eventually(lambda name=name: not alive(pids[name]))
    a.hirsel("up")

    view = lab.ended(job)
    assert "on b failed first" in view["reason"]
    assert began < view["started_at"] < view["ended_at"] < time.time()
