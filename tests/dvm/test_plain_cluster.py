"""The plugin with no pool. Each cluster runs in a process of its own, on a test host."""

import json
import os
import signal
import subprocess
import textwrap

import pytest

from rigs.mpi import daemons, hosts_of_one_world
from rigs.needs import need
from rigs.pools import PYTHON, eventually, tagged, text_of

PRELUDE = """
import json, os, signal, subprocess, sys, time
import psutil
from distributed import Client, LocalCluster
from hirsel.dvm import DvmError, DvmPlugin, dvm_uri, run_mpi

def say(**facts):
    print(json.dumps(facts), flush=True)

def failure(call, *args, **options):
    try:
        call(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def pid_of(uri):
    return int(uri.partition("@")[0].rpartition("-")[2])

def local(**options):
    return Client(LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None, **options))

if __name__ == "__main__":
"""


def script(home, body):
    (path := home.folder / "script.py").write_text(PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
    return path


def facts_of(home, body, *arguments):
    lines = home.execute(PYTHON, script(home, body), *arguments, timeout=170).stdout.splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def files_left(*hosts):
    return [p.name for host in hosts for p in host.tmp.iterdir() if not p.name.startswith("dask-")]


@pytest.fixture
def alone(network, new_home):
    host = network.host("alone")
    return host, new_home(prefix=host.prefix)


def test_one_dvm_serves_all_workers_and_leaves_nothing(alone, mpi_program, tag):
    host, home = alone
    facts = facts_of(
        home,
        """
        with local() as client:
            say(unregistered=failure(dvm_uri))
            client.register_plugin(DvmPlugin())
            client.register_plugin(DvmPlugin())
            uris = {client.submit(dvm_uri, workers=[w], pure=False).result() for w in client.nthreads()}
            say(uris=len(uris), heads=[p.name() for p in psutil.Process().children(True)].count("prte"))
            for kind, program in zip(("openmpi5", "openmpi4", "mpich"), sys.argv[1:]):
                say(**{kind: vars(client.submit(run_mpi, [program], 3).result())})
                say(**{kind + " abort": run_mpi([program, "abort", 7], 2).returncode})
            say(deserted=vars(run_mpi([sys.argv[3], "exit", 0], 2)))
            say(shell=vars(run_mpi(["sh", "-c", "printf $X$PWD$PRTE_PREFIX; echo no >&2; exit 3"], 1,
                                   cwd="/usr", env={"X": "x", "PATH": "/usr/bin"})))
            say(quick=[run_mpi(["true"], 4).returncode for _ in range(5)])
            say(missing=vars(run_mpi(["no-such-program"], 2)))
            say(too_many=failure(run_mpi, ["true"], 5), slow=failure(run_mpi, ["sleep", 60], 1, timeout=0.2))
            client.cluster.close()
        """,
        *map(mpi_program, ("openmpi5", "openmpi4", "mpich")),
    )

    assert "register_plugin(DvmPlugin())" in facts["unregistered"]
    assert facts["uris"] == facts["heads"] == 1
    for kind in ("openmpi5", "openmpi4", "mpich"):
        assert hosts_of_one_world(facts[kind]["stdout"], 3) == ["alone"] * 3
        assert (facts[kind]["returncode"], facts[f"{kind} abort"]) == (0, 7)
    assert facts["shell"] == {"returncode": 3, "stdout": "x/usr", "stderr": "no\n"}
    assert facts["deserted"]["returncode"] != 0
    assert facts["quick"] == [0] * 5
    assert facts["missing"]["returncode"] == 127 and "no-such-program" in facts["missing"]["stderr"]
    assert "5 ranks can never fit; the cluster has 4 slots on 1 host" in facts["too_many"]
    assert facts["slow"].startswith("TimeoutError: sleep was ended")
    assert (tagged(tag), files_left(host)) == ([], [])


def test_launches_never_take_more_than_the_slots(alone):
    _, home = alone
    facts_of(
        home,
        """
        with local() as client:
            client.register_plugin(DvmPlugin())
            rank = ["sh", "-c", "echo + >> record; sleep 0.2; echo - >> record"]
            results = client.gather([client.submit(run_mpi, rank, n, pure=False) for n in (3, 2, 4, 1) * 2])
            assert {result.returncode for result in results} == {0}
        """,
    )

    running, most = 0, 0
    for sign in (record := (home.folder / "record").read_text().split()):
        most = max(most, running := running + (1 if sign == "+" else -1))
    assert len(record) == 40 and 1 < most <= 4


def test_a_dvm_that_dies_hangs_or_idles_is_replaced(alone):
    _, home = alone
    facts = facts_of(
        home,
        """
        with local(processes=False) as client:
            client.register_plugin(DvmPlugin(idle="8s", patience="5s", give_up_after="5s"))
            pids = [pid_of(dvm_uri())]
            say(lost=failure(run_mpi, ["sh", "-c", f"kill -9 {pids[0]}; exec sleep 60"], 1))
            say(after_death=run_mpi(["echo", "a"], 1).stdout)
            pids.append(pid_of(dvm_uri()))
            os.kill(pids[1], signal.SIGSTOP)
            say(after_hang=run_mpi(["echo", "b"], 1).stdout)
            pids.append(pid_of(dvm_uri()))
            while any(map(psutil.pid_exists, pids)):
                time.sleep(0.1)
            say(after_idling=run_mpi(["echo", "c"], 1).stdout, dvms=len({*pids, pid_of(dvm_uri())}))
        """,
    )

    assert facts.pop("lost").startswith("DvmError")
    assert facts == {"after_death": "a\n", "after_hang": "b\n", "after_idling": "c\n", "dvms": 4}


def test_a_dvm_that_could_not_start_is_ended(alone):
    _, home = alone
    facts = facts_of(
        home,
        """
        def be_another_host_without_prrte():
            import socket, hirsel.dvm.prrte
            socket.gethostname, hirsel.dvm.prrte.find_prrte = lambda: "other", lambda: None

        def daemon_wrappers():
            return [p for p in psutil.process_iter(["ppid", "cmdline"])
                    if p.info["ppid"] == os.getpid()
                    and "hirsel.dvm.daemon_wrapper" in (p.info["cmdline"] or ())]

        with Client(LocalCluster(n_workers=0, dashboard_address=None)) as client:
            client.register_plugin(DvmPlugin())
            client.cluster.scale(1)
            client.wait_for_workers(1)
            client.run(be_another_host_without_prrte)
            say(refusal=failure(dvm_uri))
            deadline = time.monotonic() + 30
            while daemon_wrappers() and time.monotonic() < deadline:
                time.sleep(0.1)
            say(left=len(daemon_wrappers()))
        """,
    )

    assert "the worker on other cannot start the DVM's daemon" in facts["refusal"]
    assert facts["left"] == 0


def test_workers_on_other_hosts_start_the_daemons_and_kill_9_leaves_none(network, new_home, mpi_program, tag):
    hosts = network.hosts("head", "a", "b")
    head, *others = (new_home(prefix=host.prefix) for host in hosts)
    body = """
        cluster = LocalCluster(n_workers=0, host="head", scheduler_port=8786, dashboard_address=None)
        client = Client(cluster)
        client.register_plugin(DvmPlugin())
        client.wait_for_workers(2)
        say(world=client.submit(run_mpi, [sys.argv[1]], 3).result().stdout,
            spread=run_mpi([sys.argv[2]], 2, nodes=2).stdout, uri=dvm_uri())
        run_mpi(["sh", "-c", "echo up > running; exec sleep 600"], 4)
        """
    words = [*head.prefix, PYTHON, script(head, body), mpi_program(), mpi_program("mpich")]
    cluster = subprocess.Popen(words, env=head.env, cwd=head.folder, stdout=subprocess.PIPE)
    worker = (PYTHON, "-m", "distributed.cli.dask_worker", "head:8786", "--nthreads=2", "--no-nanny")
    workers = [subprocess.Popen([*home.prefix, *worker], env=home.env) for home in others]

    facts = json.loads(cluster.stdout.readline())
    assert hosts_of_one_world(facts["world"], 3) == ["a", "a", "b"]
    assert hosts_of_one_world(facts["spread"], 2) == ["a", "b"]
    text_of(head.folder / "running")
    eventually(lambda: sorted(process.name() for process in daemons(tag)) == ["prte", "prted", "prted"])

    for process in (cluster, *workers):
        os.kill(process.pid, signal.SIGKILL)
    for process in (cluster, *workers):
        process.wait()
    cluster.stdout.close()
    eventually(lambda: not any(host.pids() for host in hosts))
    assert files_left(*hosts) == []


def test_inside_slurm_it_spans_the_allocation(slurm, new_home, mpi_program):
    home = new_home(prefix=slurm.login.prefix, env=slurm.env)
    path = script(
        home,
        """
        with local(processes=False) as client:
            client.register_plugin(DvmPlugin())
            say(world=run_mpi([sys.argv[1]], 6).stdout, too_many=failure(run_mpi, ["true"], 7),
                steps=subprocess.getoutput("squeue -hs -o%j").split())
        """,
    )
    wrap = f"TMPDIR=$PWD {PYTHON} {path} {mpi_program()}"
    job = home.execute(
        "sbatch", "--parsable", "-wsmall,large", "--exclusive", "-oout", "-eerr", "--wrap", wrap
    )

    assert slurm.until_over(job.stdout.strip()) == "COMPLETED", (home.folder / "err").read_text()
    facts = json.loads((home.folder / "out").read_text())
    assert sorted(hosts_of_one_world(facts["world"], 6)) == ["large"] * 4 + ["small"] * 2
    assert "6 slots on 2 hosts" in facts["too_many"] and "prted" in facts["steps"]
    assert slurm.leftovers() == [] and not list(home.folder.glob("hirsel-dvm-*"))


def test_on_a_slurm_cluster_of_dask_jobqueue(slurm, new_home, mpi_program, tag):
    need(subprocess.run([PYTHON, "-c", "import dask_jobqueue"]).returncode == 0, "needs dask-jobqueue")
    home = new_home(prefix=slurm.login.prefix, env=slurm.env)
    body = """
        from dask_jobqueue import SLURMCluster
        cluster = SLURMCluster(
            cores=2, processes=1, memory="900MB", nanny=False, job_extra_directives=["--exclusive"],
            scheduler_options={"host": "login", "dashboard_address": None},
        )
        client = Client(cluster)
        client.register_plugin(DvmPlugin())
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        say(world=client.submit(run_mpi, [sys.argv[1]], 4).result().stdout)
        os.kill(os.getpid(), signal.SIGKILL)
        """

    done = home.execute(PYTHON, script(home, body), mpi_program(), status=-signal.SIGKILL)

    assert len(set(hosts_of_one_world(json.loads(done.stdout)["world"], 4))) == 2
    eventually(lambda: not daemons(tag) and not slurm.leftovers())
    assert not [name for name in files_left(slurm.login) if name.startswith("hirsel")]
