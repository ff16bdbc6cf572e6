"""`--mpi` ranks are one world, and otherwise ranks like any others."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from hirsel.model.mpi import WAITS_IN_INIT
from rigs.mpi import COMPILERS, daemons, hosts_of_one_world
from rigs.needs import need
from rigs.nvml import FakeNvml
from rigs.pools import PYTHON, alive, eventually

MPI4PY = """
import socket
from mpi4py import MPI
w = MPI.COMM_WORLD
print(f"{w.rank} of {w.size}, sum {w.allreduce(w.rank)}, on {socket.gethostname()}")
"""


@pytest.fixture
def pool(lab):
    """One test host, with room for four ranks."""
    return lab.start("--cpus", "4")


def test_every_mpi_spans_hosts_on_one_dvm(lab, mpi_program, tag):
    a, _, _ = lab.pool("abc", "--cpus", "2")
    assert not daemons(tag)
    seen = set()

    for command in (*([mpi_program(kind)] for kind in COMPILERS), [PYTHON, "-c", MPI4PY]):
        done = a.hirsel("run", "--mpi", "-n", "5", *command)

        hosts = hosts_of_one_world(done.stdout, 5)
        assert sorted(map(hosts.count, "abc")) == [1, 2, 2], command
        assert "warning" not in done.stderr
        seen |= set(daemons(tag))

    assert sorted(process.name() for process in seen) == ["prte", "prted", "prted"]


def test_ranks_have_their_own_slice_arguments_variables_and_logs(lab, mpi_program):
    a, _ = lab.pool("ab", "--cpus", "4", "--simulate", "t4:2")
    script = 'echo "$HIRSEL_GPU_UUIDS|$1|$MINE|$PRTE_PREFIX|$PWD"; exec "$0"'
    options = ("--mpi", "-n", "4", "--gpu", "4GB", "--array", "7,8")
    job = a.submit(*options, "sh", "-c", script, mpi_program(), "{index} é'", env={"MINE": "a\tb"})

    assert lab.ended(job)["state"] == "succeeded"
    for index in (7, 8):
        ranks = lab.show(f"{job}.{index}")["ranks"]
        assert len({rank["gpus"][0]["uuid"] for rank in ranks}) == 4
        for rank in ranks:
            own, world = a.logs(f"{job}.{index}", "--rank", rank["rank"]).splitlines()
            assert own == f"{rank['gpus'][0]['uuid']}|{index} é'|a\tb||{a.folder}"
            assert world == f"{rank['rank']} of 4, sum 6, on {rank['node']}"


@pytest.mark.parametrize("kind", COMPILERS)
def test_abort_ends_the_job_with_its_code(lab, mpi_program, kind):
    a, _ = lab.pool("ab", "--cpus", "2")
    run = ("run", "--mpi", "-n", "3", "--grace", "1s", mpi_program(kind))

    assert "called MPI_Abort with code 17" in a.hirsel(*run, "abort", "17", status=17).stderr
    assert "rank 2 on" in a.hirsel(*run, "exit", "5", status=5).stderr
    a.hirsel(*run, "abort", "0")
    a.hirsel(*run, "abort", "256", status=1)
    a.hirsel(*run, "abort", "-2", status=254)
    hosts_of_one_world(a.hirsel(*run).stdout, 3)


@pytest.mark.parametrize("kind", ["openmpi5", "mpich"])
def test_a_rank_that_leaves_without_finalizing_does_not_hang_the_rest(pool, mpi_program, kind):
    job = pool.submit("--mpi", "-n", "2", "--grace", "1s", mpi_program(kind), "exit", "0")

    view = pool.ended(job)

    assert view["state"] == "failed" and view["reason"]


def test_a_rank_has_its_grace_time_to_save_after_the_others_have_gone(lab, mpi_program, gate):
    a, _ = lab.pool("ab", "--cpus", "3")
    job = a.submit("--mpi", "-n", "3", "--nodes", "2", mpi_program(), "save", gate.path)
    first, *others = (rank["pid"] for rank in lab.running(job)["ranks"])
    eventually(lambda: a.logs(job).count("sum 3") == 3)

    a.hirsel("cancel", job)
    eventually(lambda: not any(map(alive, others)))
    a.hirsel("run", "--mpi", "--each-node", mpi_program())
    assert alive(first)
    gate.open()

    assert lab.ended(job)["state"] == "cancelled"
    assert "saved" in a.logs(job, "--rank", "0")


def test_worlds_of_one_are_never_silent(pool, mpi_program, gate):
    for command in ([mpi_program()], [mpi_program("mpich")], [PYTHON, "-c", MPI4PY]):
        assert "without --mpi" in pool.hirsel("run", "-n", "2", *command).stderr

    (wrapper := pool.folder / "wrapper.sh").write_text(f"exec '{mpi_program('mpich')}'")
    assert "without --mpi" in pool.hirsel("run", "-n", "2", "sh", wrapper).stderr

    job = pool.submit("-n", "2", "sh", "-c", f"$HIDDEN wait {gate.path}", env={"HIDDEN": mpi_program()})
    assert "without --mpi" in eventually(lambda: pool.show(job)["warnings"])[0]
    gate.open()

    scrubbed = pool.hirsel("run", "--mpi", "-n", "2", "env", "-i", "HOME=/", mpi_program("mpich"))
    assert scrubbed.stdout.count("0 of 1") == 2 and "did not join one MPI world" in scrubbed.stderr

    for quiet in (["-n", "2", "true"], [mpi_program()], ["--mpi", mpi_program()]):
        assert "warning" not in pool.hirsel("run", *quiet).stderr


def test_a_wait_in_mpi_init_is_told_and_can_be_limited(pool, mpi_program, new_gate):
    peer, end = new_gate(), new_gate()
    late = f'[ "$RANK" = 0 ] || until [ -e {peer.path} ]; do sleep 0.1; done; exec "$0" wait {end.path}'

    def submit(kind, limit, retries):
        options = ("--mpi", "-n", "2", "--cpus", "0.1", "--stall-after", limit, "--retries", retries)
        return pool.submit(*options, "sh", "-c", late, mpi_program(kind))

    limited = [submit(kind, "1s", 0) for kind in COMPILERS]
    patient = [submit(kind, "8s", 100) for kind in ("openmpi5", "mpich")]
    for job in limited:
        assert "stalled for 1s in MPI_Init" in pool.ended(job)["reason"]
    for job in patient:
        eventually(lambda job=job: WAITS_IN_INIT in pool.show(job)["warnings"])

    peer.open()
    for job in patient:
        eventually(lambda job=job: "0 of 2" in pool.logs(job))
        eventually(lambda job=job: WAITS_IN_INIT not in pool.show(job)["warnings"])
    end.open()
    assert [pool.ended(job)["state"] for job in patient] == ["succeeded"] * 2


def test_with_no_prrte_it_says_what_to_install(home, tmp_path):
    need(not shutil.which("prte", path="/usr/bin:/bin"), "needs a machine with no PRRTE of its own")
    home.execute(PYTHON, "-m", "venv", "--without-pip", bare := tmp_path / "bare")
    (packages,) = bare.glob("lib/python*/site-packages")
    (packages / "rest.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    home.execute(bare / "bin/python", "-m", "hirsel", "up", "--cpus", "2", env={"PATH": "/usr/bin:/bin"})

    assert "extra `mpi`" in home.refused("run", "--mpi", "-n", "2", "true")
    assert "extra `mpi`" in home.hirsel("doctor", status=None).stdout
    home.hirsel("run", "-n", "2", "true")


def test_ranks_are_pinned_near_their_cards_unless_cpus_are_oversubscribed(lab, tmp_path):
    need(len(cores := sorted(os.sched_getaffinity(0))) > 1, "needs two cores")
    nvml = FakeNvml(tmp_path)
    nvml.add_card()
    nvml.add_card()
    env = nvml.env | {"HIRSEL_SYSFS": str(tmp_path / "sys"), "CUDA_VISIBLE_DEVICES": None}
    home = lab.machine("a", env=env)
    report = (PYTHON, "-c", "import os; print(os.environ['HIRSEL_GPU_UUIDS'], *os.sched_getaffinity(0))")

    def affinities():
        job = home.submit("--mpi", "-n", "2", "--gpu", "1", *report)
        assert home.ended(job)["state"] == "succeeded"
        lines = (home.logs(job, "--rank", rank).split() for rank in (0, 1))
        return {uuid: sorted(map(int, own)) for uuid, *own in lines}

    home.hirsel("up", "--cpus", "2")
    cards = home.node()["gpus"]
    for card, core in zip(cards, cores[1::-1], strict=True):
        (folder := tmp_path / "sys/bus/pci/devices" / card["pci_address"]).mkdir(parents=True)
        (folder / "local_cpulist").write_text(f"{core}\n")
    assert affinities() == {cards[0]["uuid"]: [cores[1]], cards[1]["uuid"]: [cores[0]]}

    home.hirsel("down")
    home.hirsel("up", "--cpus", len(cores) + 1)
    assert list(affinities().values()) == [cores, cores]


def test_a_launcher_runs_once_with_a_hostfile_while_the_gang_is_held(lab, gate, tag):
    a, _ = lab.pool("ab", "--cpus", "2")
    script = f'echo "$1 ranks"; sort "$0"; cmp "$0" "$HIRSEL_HOSTFILE" && {gate.shell}'
    job = a.submit("--launcher", "-n", "4", "sh", "-c", script, "{hostfile}", "{ranks}")
    a.until(job, "running")
    other = a.submit("true")

    assert [node["leased_cpus"] for node in lab.nodes().values()] == [2, 2]
    assert lab.show(other)["state"] == "queued"
    gate.open()
    assert lab.ended(job)["state"] == lab.ended(other)["state"] == "succeeded"
    count, *hosts = a.logs(job).splitlines()
    assert count == "4 ranks" and len(hosts) == 4 and hosts[0] == hosts[1] != hosts[2] == hosts[3]
    assert not daemons(tag)


@pytest.mark.parametrize(
    ("kind", "launcher"),
    [
        ("openmpi5", f"{Path(sys.prefix, 'bin/mpirun')} --oversubscribe --hostfile {{hostfile}}"),
        ("mpich", "mpiexec.mpich -f {hostfile}"),
    ],
    ids=["openmpi5", "mpich"],
)
def test_real_launchers_read_the_hostfile(pool, mpi_program, kind, launcher):
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    done = pool.hirsel(
        "run", "--launcher", "-n", "3", *launcher.split(), "-n", "{ranks}", mpi_program(kind), env=root
    )

    assert hosts_of_one_world(done.stdout, 3) == ["a"] * 3
    assert "warning" not in done.stderr
