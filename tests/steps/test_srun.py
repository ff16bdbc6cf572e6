"""`srun` on two test hosts that have no Slurm, and beside a real Slurm."""

import importlib.util
import os
import pty
import re
import signal
import subprocess

import pytest

from hirsel.model.mpi import STEP_WAITS_IN_INIT
from rigs.hosts import Network
from rigs.lab import Lab
from rigs.mpi import hosts_of_one_world
from rigs.needs import need
from rigs.pools import Home, alive, end_tagged, eventually, kill, text_of

TWO_BY_TWO = ("-N2", "--ntasks-per-node=2")


class Cluster:
    """A pool of the nodes `a` and `b`, each with four CPUs and two cards, used through Slurm's commands."""

    def __init__(self, folder):
        self.tag, self.network, self.homes = os.urandom(8).hex(), Network(folder / "network"), []
        self.lab = Lab(self.network, self._new_home(folder))
        self.head, self.other = self.lab.pool("ab", "--simulate", "t4:2", "--cpus", "4")
        self.head.hirsel("slurm", "install", folder / "bin")
        self.head.env["PATH"] = f"{folder / 'bin'}:{self.head.env['PATH']}"

    def _new_home(self, folder):
        def make(name, **options):
            self.homes.append(Home(folder / name, self.tag, **options))
            return self.homes[-1]

        return make

    def start(self, folder, script, *flags):
        words = "sbatch", "--parsable", "-o", "out", *flags
        return self.head.execute(*words, input="#!/bin/bash\n" + script, cwd=folder).stdout.strip()

    def batch(self, folder, script, *flags, state="succeeded"):
        job = self.lab.ended(self.start(folder, script, *flags))
        assert job.state == state, (job.reason, (folder / "out").read_text())
        return (folder / "out").read_text()

    def steps(self, job):
        with self.lab.api() as pool:
            return pool.request("GET", f"/v1/jobs/{job}/steps")["steps"]


def passed_on(folder, line):
    """Wait for a task's line to come through `srun`, which by then passes signals on too."""
    eventually(lambda: line in text_of(folder / "out").splitlines())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("srun"))
    yield cluster
    end_tagged(cluster.tag)
    cluster.network.close()
    for home in cluster.homes:
        assert "Traceback" not in home.log(), home.log()


COMPARED = r"""
sorted() { echo "+ $1"; shift; "$@" 2>&1 | sort; echo "= ${PIPESTATUS[0]}"; }
status() { echo "+ $*"; "$@" 2>/dev/null; echo "= $?"; }
names='NTASKS|NPROCS|NNODES|JOB_NUM_NODES|NODELIST|JOB_NODELIST|TASKS_PER_NODE|NTASKS_PER_NODE|CPUS_ON_NODE'
names+='|STEP_?ID|STEP_NODELIST|STEP_NUM_\w+|STEP_TASKS_PER_NODE|STEP_GPUS|GPUS_ON_NODE|CPUS_PER_TASK|UMASK'
names+='|DISTRIBUTION|PROCID|LOCALID|NODEID|GTIDS|JOB_NAME|JOB_CPUS_PER_NODE\w*|TOPOLOGY_ADDR'
show="env | grep -E '^SLURM(_($names)|D_NODENAME)='; [ \$SLURM_TASK_PID = \$\$ ] && echo own pid"
show+='; echo $CUDA_VISIBLE_DEVICES | tr , "\n" | wc -l'
second=$(echo $SLURM_JOB_NODELIST | cut -d, -f2)
sorted all srun -l sh -c "$show"
sorted one srun -n1 sh -c "$show"
sorted cyclic srun -l -m cyclic sh -c "$show"
sorted part srun -N1 -n1 -w $second --gres=gpu:1 -c1 -J own sh -c "$show"
sorted own-cards srun -l --gpus-per-task=1 sh -c "$show"
echo in | sorted input srun -l cat
sorted failing srun sh -c 'exit $((SLURM_PROCID % 3))'
sorted crashing srun -N1 -n1 sh -c 'ulimit -c 0; kill -SEGV $$'
others='for task in 0 2 3; do until [ -e up.$task ]; do sleep 0.05; done; done'
status srun -K sh -c ": > up.\$SLURM_PROCID; [ \$SLURM_PROCID = 1 ] && { $others; exit 3; }; sleep 60"
for wrong in -n9 -N3 -N1 --gres=gpu:3 --nodelist=small; do status srun $wrong true; done
status srun -n1 nosuch
printf '#!/bin/sh\necho own\n' > beside; chmod +x beside; status srun -n1 beside
status srun --ntasks-per-node=1 printenv SLURM_NTASKS_PER_NODE
echo old | tee f.0 > g; status srun -n2 -o f.%t -e e.%n.%2s sh -c 'echo $SLURM_PROCID; echo e >&2'
grep . f.? e.*
status srun -n2 -o g sh -c 'echo abc; echo e >&2'; sort g
A=a B=b status srun -n1 --export=A,C=c /usr/bin/printenv A B C
status srun -N1 -n1 -r1 printenv SLURMD_NODENAME
own=$(env | grep ^HIRSEL_)
sorted bare env -i PATH=$PATH SLURM_CONF=$SLURM_CONF SLURM_JOB_ID=$SLURM_JOB_ID $own \
    srun -n2 hostname
meet='touch $0; until [ -e $1 ]; do sleep 0.05; done'
srun -N1 -n1 --exact --mem=100 --gres=gpu:1 -w $second sh -c "$meet" x y &
status srun -N1 -n1 --exact --mem=100 --gres=gpu:1 -w $second sh -c "$meet" y x; wait
srun -N1 -n1 --exact --gres=none -w $second sh -c "$meet" p q &
until [ -e p ]; do sleep 0.05; done
status srun -N1 -n1 --exact --gres=none --immediate=1 -w $second true | sed 's/= [1-9].*/= busy/'
status srun -N1 -n1 --overlap -w $second touch q; wait
status srun -o /no/such true
"""


def test_one_script_sees_the_same_on_slurm_and_on_hirsel(cluster, slurm, tmp_path):
    flags = *TWO_BY_TWO, "--gres=gpu:2", "--mem=500", "-J", "same"
    (theirs := tmp_path / "slurm").mkdir()
    (script := tmp_path / "script").write_text("#!/bin/bash\n" + COMPARED)
    job = slurm.run("sbatch", "--parsable", "-D", theirs, "-o", "out", *flags, script)
    ours = cluster.batch(tmp_path, COMPARED, *flags)
    assert slurm.until_over(job) == "COMPLETED"
    real = (theirs / "out").read_text().replace("large", "a").replace("spare", "b")
    # Slurm may hear of a step's end only after the next `srun` has asked, which then says that it waits.
    real = re.sub(r"(?m)^srun: (Job \d+ step creation .* disabled|Step created for).*\n", "", real)
    assert ours.splitlines() == real.splitlines() and ours.count("own pid") == 14


def test_torchrun_spans_the_nodes(cluster, tmp_path):
    need(importlib.util.find_spec("torch"), "needs PyTorch")
    (tmp_path / "train.py").write_text(
        "import socket, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank()))\n"
        "print(f'{dist.get_rank()} of {dist.get_world_size()}, sum {total}, on {socket.gethostname()}')\n"
        "dist.destroy_process_group()\n"
    )
    script = """#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=1
head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
address=$(srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address)
srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_id $RANDOM --rdzv_backend c10d \\
    --rdzv_endpoint $address:29500 train.py
"""
    assert sorted(hosts_of_one_world(cluster.batch(tmp_path, script), 2)) == ["a", "b"]


def test_jax_finds_its_world(cluster, tmp_path):
    need(importlib.util.find_spec("jax"), "needs JAX")
    (tmp_path / "train.py").write_text(
        "import socket, jax\n"
        "jax.distributed.initialize()\n"
        "from jax.experimental.multihost_utils import process_allgather\n"
        "total = process_allgather(rank := jax.process_index()).sum()\n"
        "print(f'{rank} of {jax.process_count()}, sum {total}, on {socket.gethostname()}')\n"
    )
    assert hosts_of_one_world(cluster.batch(tmp_path, "srun python train.py", "-N2"), 2) == ["a", "b"]


@pytest.mark.parametrize("kind", ["openmpi5", "mpich"])
def test_pmix_joins_the_tasks_of_each_step(cluster, tmp_path, mpi_program, kind):
    script = f"""program={mpi_program(kind)}
srun --mpi=pmix -o first $program
srun --mpi=pmix -N1 -n2 -w b -o second $program
srun --mpi=pmix -n2 $program abort 7; echo "abort $?"
srun --mpi=pmix -n2 $program exit 0; echo "deserted $?"
"""
    out = cluster.batch(tmp_path, script, *TWO_BY_TWO)
    assert hosts_of_one_world((tmp_path / "first").read_text(), 4) == list("aabb")
    assert hosts_of_one_world((tmp_path / "second").read_text(), 2) == list("bb")
    assert "abort 7\n" in out and "deserted 0" not in out


def test_a_steps_wait_in_mpi_init_is_told_until_the_step_ends(cluster, mpi_program, new_gate):
    give_up, end = new_gate(), new_gate()
    task = f"[ $SLURM_PROCID = 0 ] && exec {mpi_program()}; {give_up.shell}; exit 1"
    script = f'srun --jobid=$HIRSEL_JOB_ID --mpi=pmix -K -n2 sh -c "$0"; {end.shell}'

    def submit(limit, retries):
        options = "--on", "a", "--cpus", "2", "--stall-after", limit, "--retries", retries
        return cluster.head.submit(*options, "sh", "-c", script, task)

    limited, patient = submit("1s", 0), submit("8s", 100)
    assert "stalled for 1s in MPI_Init" in cluster.lab.ended(limited).reason
    eventually(lambda: STEP_WAITS_IN_INIT in cluster.lab.show(patient)["warnings"])

    give_up.open()
    eventually(
        lambda: (
            (job := cluster.lab.show(patient))["state"] == "running"
            and STEP_WAITS_IN_INIT not in job["warnings"]
        )
    )
    end.open()
    assert cluster.lab.ended(patient).state == "succeeded"


def test_mpirun_starts_its_daemons_with_srun(cluster, tmp_path, mpi_program):
    script = f"mpirun --allow-run-as-root --bind-to none {mpi_program()}"
    assert hosts_of_one_world(cluster.batch(tmp_path, script, *TWO_BY_TWO), 4) == list("aabb")


def test_steps_take_turns_on_the_cards(cluster, tmp_path):
    script = """for i in 1 2 3 4; do
srun -Q -n1 --exact --gres=gpu:1 sh -c 'mkdir $HIRSEL_GPU_UUIDS && echo $HIRSEL_GPU_UUIDS >> used
    until [ $(wc -l < used) -ge 2 ]; do sleep 0.05; done; rmdir $HIRSEL_GPU_UUIDS' &
done; wait"""
    job = cluster.lab.ended(cluster.start(tmp_path, script, "-n4", "--gres=gpu:2"))
    assert set((tmp_path / "used").read_text().split()) == {gpu["uuid"] for gpu in job.ranks[0]["gpus"]}
    assert [(x["number"], x["gpus"], x["state"]) for x in cluster.steps(job.id)] == [
        (number, 1, "succeeded") for number in range(4)
    ]


def test_the_timed_signal_reaches_every_task_and_not_the_script(cluster, tmp_path, gate):
    task = f"trap 'echo got; exit 0' USR2; echo $$ > $SLURM_PROCID; {gate.shell}"
    (tmp_path / "task").write_text(task)
    job = cluster.start(tmp_path, "srun -l sh task; echo over", "-N2", "-t10", "--signal=USR2@120")
    text_of(tmp_path / "0"), text_of(tmp_path / "1")
    cluster.head.hirsel("update", job, "--time", "121s")
    assert cluster.lab.ended(job).state == "succeeded"
    assert sorted((tmp_path / "out").read_text().splitlines()) == ["0: got", "1: got", "over"]


def test_a_step_outlives_the_controller_and_gets_one_sigterm_with_its_job(cluster, tmp_path, new_gate):
    first, second = new_gate(), new_gate()
    (tmp_path / "task.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('term'))\n"
        f"for gate in {str(first.path), str(second.path)}:\n"
        "    print('at a gate')\n"
        "    while not os.path.exists(gate): time.sleep(0.05)\n"
    )
    job, out = cluster.start(tmp_path, "srun python task.py; true", "-N2"), tmp_path / "out"
    eventually(lambda: out.exists() and out.read_text().count("gate") == 2)
    kill(cluster.head.controller_pid())
    first.open()
    cluster.head.hirsel("up")
    eventually(lambda: out.read_text().count("gate") == 4)
    cluster.head.hirsel("cancel", job)
    eventually(lambda: out.read_text().count("term") >= 2)
    second.open()
    assert cluster.lab.ended(job).state == "cancelled" and out.read_text().count("term") == 2


def test_a_stopped_job_saves_in_its_step_and_its_script_goes_no_further(cluster, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\n"
        "from hirsel.checkpoint import Checkpointer\n"
        "class State:\n"
        "    def load_state_dict(self, _): pass\n"
        "    def state_dict(self):\n"
        "        while os.path.exists('ready') and os.path.exists('/proc/' + os.environ['SCRIPT']):\n"
        "            time.sleep(0.02)\n"
        "        return {}\n"
        "print('began')\n"
        "with Checkpointer({'state': State()}, every='1h') as checkpoints:\n"
        "    for step in checkpoints.steps(10**9):\n"
        "        open('ready', 'w').close(), time.sleep(0.02)\n"
    )
    script = "SCRIPT=$$ HIRSEL_CHECKPOINT_DIR=$PWD/own srun python train.py; touch finished"
    job = cluster.start(tmp_path, script)
    eventually((tmp_path / "ready").exists)
    passed_on(tmp_path, "began")
    cluster.head.hirsel("cancel", "--grace", "30s", job)
    assert cluster.lab.ended(job).state == "cancelled" and not (tmp_path / "finished").exists()
    out = (tmp_path / "out").read_text()
    assert any((tmp_path / "own").iterdir()) and "stopping on SIGTERM" in out and "could not" not in out, out


def test_a_share_caps_a_task_and_grows_when_its_file_says_that_it_ran_out(cluster, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.10.0'")
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "if os.environ['HIRSEL_ATTEMPT'] == '2': sys.exit(3)\n"
        "print(os.environ['PYTORCH_CUDA_ALLOC_CONF'], os.environ['HIRSEL_GPU_CAP_FRACTION'])\n"
        "sys.exit('CUDA out of memory')\n"
    )
    script = "srun -o task.%t python train.py"
    job = cluster.lab.ended(cluster.start(tmp_path, script, "--gres=gpu:auto"))
    assert (job.state, job.attempt, job.exit_code) == ("failed", 2, 3), (tmp_path / "out").read_text()
    option, fraction = (tmp_path / "task.0").read_text().split()[:2]
    assert option == f"per_process_memory_fraction:{float(fraction):g}"


def test_sigterm_to_srun_ends_a_task_that_ignores_it(cluster, tmp_path):
    script = """srun sh -c 'trap "echo term" TERM; echo ready; while :; do sleep 0.05; done' &
until [ -e go ]; do sleep 0.05; done; kill $!; wait $!; echo "= $?"
"""
    job = cluster.start(tmp_path, script)
    cluster.head.hirsel("update", job, "--grace", "1s")
    passed_on(tmp_path, "ready")
    (tmp_path / "go").touch()
    assert cluster.lab.ended(job).state == "succeeded"
    assert (tmp_path / "out").read_text().endswith("= 137\n")


def test_a_step_can_be_signalled_and_leaves_nothing(cluster, tmp_path, gate):
    script = f"srun -N1 -n1 -w b sh -c 'setsid sleep 600 & echo $! > pid; wait'; echo $?; {gate.shell}"
    job = cluster.start(tmp_path, script, "-N2")
    pid = int(text_of(tmp_path / "pid"))
    with cluster.lab.api() as pool:
        told = pool.request("POST", f"/v1/jobs/{job}/steps/signal", {"signal": "USR1", "step": 0})
    eventually(lambda: (tmp_path / "out").read_text().endswith("138\n") and not alive(pid))
    (step,) = cluster.steps(job)
    assert (told["signalled"], step["state"], step["signal"], step["nodes"]) == (1, "cancelled", 10, ["b"])
    gate.open()


def test_outside_a_job_it_submits_one(cluster):
    line = "echo $SLURM_PROCID $SLURMD_NODENAME $SLURM_JOB_NAME $(cat) $HIRSEL_GPU_UUIDS; exit $SLURM_PROCID"
    done = cluster.head.execute(
        "srun", *TWO_BY_TWO, "--gpus-per-task=1", "sh", "-c", line, input="in", status=3
    )
    rows = sorted(map(str.split, done.stdout.splitlines()))
    assert [row[:4] for row in rows] == [[str(task), node, "sh", "in"] for task, node in enumerate("aabb")]
    job = cluster.head.ended("last")
    assert [row[4] for row in rows] == [gpu["uuid"] for rank in job["ranks"] for gpu in rank["gpus"]]
    assert (job["state"], job["exit_code"]) == ("failed", 3)


def test_pty_opens_a_shell_on_another_node(cluster):
    master, far = pty.openpty()
    arguments = cluster.head._arguments(("srun", "-w", "b", "--pty", "bash", "--norc"), None, {})
    with subprocess.Popen(**arguments | dict.fromkeys(("stdin", "stdout", "stderr"), far)) as srun:
        seen = b""
        while b"bash-" not in seen:
            seen += os.read(master, 4096)
        os.write(master, b"[ -t 1 ] && echo $HOSTNAME-$SLURM_JOB_NAME; exit 4\r")
        while b"b-bash" not in seen:
            seen += os.read(master, 4096)
        assert srun.wait(60) == 4
    os.close(master), os.close(far)


def test_a_second_interrupt_ends_the_step_and_its_job(cluster):
    arguments = cluster.head._arguments(("srun", "sh", "-c", "echo $$; exec sleep 600"), None, {})
    with subprocess.Popen(**arguments) as srun:
        pid = int(srun.stdout.readline())
        srun.send_signal(signal.SIGINT)
        assert any("one more within 1 sec" in line for line in iter(srun.stderr.readline, ""))
        assert alive(pid)
        eventually(lambda: srun.send_signal(signal.SIGINT) or not alive(pid))
        assert srun.wait(60) in (130, 137)
    assert cluster.head.ended("last")["state"] in ("failed", "cancelled")
