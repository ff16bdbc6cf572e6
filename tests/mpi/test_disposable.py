"""A pool's DVM comes and goes, and no job pays for it."""

import os
import re
import signal

import pytest

from rigs.mpi import daemons, hosts_of_one_world
from rigs.pools import alive, eventually, kill, tagged


@pytest.fixture
def waiter(lab, mpi_program, gate):
    """Submits an MPI job that waits at the gate, and returns once its ranks have met."""

    def submit(*options, kind="openmpi5"):
        job = lab.head.submit("--mpi", "--grace", "1s", *options, mpi_program(kind), "wait", gate.path)
        ranks = lab.running(job)["ranks"]
        eventually(lambda: lab.head.logs(job).count(", sum ") == len(ranks))
        return job

    return submit


def outcome(lab, job):
    view = lab.ended(job)
    return view["state"], view["attempt"]


def scratch_of(processes):
    return {process.environ()["TMPDIR"] for process in processes}


def test_two_pools_on_one_host_never_meet_and_leave_nothing(network, new_home, mpi_program, gate, tag):
    host = network.host("a")
    homes = [new_home(prefix=host.prefix) for _ in range(2)]
    jobs = []
    for home in homes:
        home.hirsel("up", "--cpus", "2")
        jobs.append(home.submit("--mpi", "-n", "2", mpi_program(), "wait", gate.path))
    for home, job in zip(homes, jobs, strict=True):
        eventually(lambda home=home, job=job: home.logs(job).count("sum 1") == 2)
    assert len(scratch := scratch_of(daemons(tag))) == 2

    homes[0].hirsel("down", "--force", "--grace", "1s")
    assert len(daemons(tag)) == 1
    gate.open()
    view = homes[1].ended(jobs[1])
    homes[1].hirsel("down")

    assert (view["state"], view["attempt"]) == ("succeeded", 1)
    eventually(lambda: not tagged(tag))
    assert not any(map(os.path.exists, scratch)) and not list(host.tmp.iterdir())
    assert not [path for home in homes for path in home.path.glob("hosts/*/dvm/*")]


def test_jobs_and_their_dvm_outlive_controller_and_agent(lab, waiter, mpi_program, gate, tag):
    a, b = lab.pool("ab", "--cpus", "4")
    jobs = [waiter("--each-node", kind=kind) for kind in ("openmpi5", "mpich")]
    before = set(daemons(tag))

    kill(lab.nodes()["b"]["agent_pid"])
    kill(a.controller_pid())
    a.hirsel("up")
    b.hirsel("up")
    lab.until_nodes(a="up", b="up")
    assert hosts_of_one_world(a.hirsel("run", "--mpi", "--each-node", mpi_program()).stdout, 2)
    a.hirsel("down", "--keep-jobs")
    gate.open()
    a.hirsel("up")

    assert [outcome(lab, job) for job in jobs] == [("succeeded", 1)] * 2
    assert set(daemons(tag)) == before


@pytest.mark.parametrize("victim", ["prte", "prted"])
def test_jobs_of_a_dead_dvm_are_requeued_and_no_other_notices(lab, waiter, gate, tag, victim):
    a, _ = lab.pool("ab", "--cpus", "4")
    plain = a.submit("--each-node", *gate.command)
    job = waiter("--each-node")
    before = daemons(tag)

    daemons(tag, victim)[0].kill()
    lab.running(job, attempt=2)
    gate.open()

    assert (outcome(lab, job), outcome(lab, plain)) == (("succeeded", 2), ("succeeded", 1))
    assert "DVM" in lab.show(job)["attempts"][0]["reason"]
    eventually(lambda: not any(alive(process.pid) for process in before))


@pytest.mark.parametrize("victim", ["prte", "prted"])
def test_a_dvm_that_hangs_is_replaced(lab, mpi_program, tag, victim):
    a, _ = lab.pool("ab", "--cpus", "4", dvm_patience=5)
    run = ("--mpi", "--each-node", mpi_program())
    a.hirsel("run", *run)
    before = daemons(tag)

    daemons(tag, victim)[0].send_signal(signal.SIGSTOP)

    assert lab.ended(a.submit(*run))["state"] == "succeeded"
    eventually(lambda: not any(alive(process.pid) for process in before))


def test_a_job_waits_out_a_time_in_which_no_dvm_can_start(lab, mpi_program):
    a = lab.start("--cpus", "2")
    (obstacle := a.path / "hosts/a/dvm").touch()
    job = a.submit("--mpi", "-n", "2", mpi_program())
    eventually(lambda: a.log().count("could not be wired") >= 5)

    obstacle.unlink()

    assert outcome(lab, job) == ("succeeded", 1)


def test_a_new_node_gets_a_new_dvm_while_the_old_one_drains(lab, waiter, mpi_program, gate, tag):
    a, _ = lab.pool("ab", "--cpus", "4")
    job = waiter("--each-node")
    old = daemons(tag)

    lab.join("c", "--cpus", "4")
    done = a.hirsel("run", "--mpi", "--each-node", mpi_program())

    assert sorted(hosts_of_one_world(done.stdout, 3)) == ["a", "b", "c"]
    assert len(daemons(tag, "prte")) == 2
    gate.open()
    assert outcome(lab, job) == ("succeeded", 1)
    eventually(lambda: not any(alive(process.pid) for process in old))
    assert len(daemons(tag)) == 3


def test_an_idle_dvm_is_stopped_and_its_ports_are_shut(lab, waiter, mpi_program, gate, tag):
    a, b = lab.pool("ab", "--cpus", "4", dvm_idle=1)
    ports = a.host.listening_ports(), b.host.listening_ports()
    job = waiter("--each-node")
    assert b.host.listening_ports() > ports[1]

    gate.open()

    assert outcome(lab, job) == ("succeeded", 1)
    eventually(lambda: not daemons(tag) and (a.host.listening_ports(), b.host.listening_ports()) == ports)
    hosts_of_one_world(a.hirsel("run", "--mpi", "--each-node", mpi_program()).stdout, 2)


def test_an_unrelated_node_ends_only_jobs_on_the_shared_dvm(lab, waiter, gate, tag):
    _, _, c = lab.pool("abc", "--cpus", "4")
    own = waiter("--own-dvm", "--each-node", "--on", "a,b")
    private = daemons(tag)
    shared = waiter("--each-node", "--on", "a,b")
    assert (len(private), len(daemons(tag))) == (2, 5)

    c.host.kill_everything()
    lab.running(shared, attempt=2)
    gate.open()

    assert (outcome(lab, own), outcome(lab, shared)) == (("succeeded", 1), ("succeeded", 2))
    eventually(lambda: not any(alive(process.pid) for process in private))


def test_a_dvm_with_no_job_goes_with_its_controller(lab, mpi_program, tag):
    a, _ = lab.pool("ab", "--cpus", "4")
    a.hirsel("run", "--mpi", "--each-node", mpi_program())
    scratch = scratch_of(daemons(tag))

    a.hirsel("down", "--keep-jobs")

    eventually(lambda: not daemons(tag) and not any(map(os.path.exists, scratch)))


def test_a_rank_is_not_sent_the_news_of_every_earlier_job(lab, waiter):
    a, b = lab.pool("ab", "--cpus", "2")

    def bytes_sent_to_a_new_rank():
        job = waiter("--each-node")
        sockets = b.host.run("ss", "-tnipHO", "dst", "127.0.0.1").splitlines()
        own = next(line for line in sockets if f"pid={lab.show(job)['ranks'][1]['pid']}," in line)
        a.hirsel("cancel", job)
        a.hirsel("wait", a.submit("--array", "1-60", "--mpi", "--each-node", "true"))
        return int(re.search(r"bytes_received:(\d+)", own)[1])

    first, later = bytes_sent_to_a_new_rank(), bytes_sent_to_a_new_rank()

    assert later - first < 6000  # each cached event takes about 180
