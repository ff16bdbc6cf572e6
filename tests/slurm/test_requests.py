"""A pool has all of its allocation and no more, however the allocation was asked of a real Slurm."""

import json
import shutil
import time

import psutil
import pytest

from hirsel.slurm import allocation as allocations
from rigs.pools import eventually, kill

SIMULATE = ("--simulate", "t4:2")


def cards(home):
    return {node["name"]: len(node["gpus"]) for node in home.status()["nodes"]}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("-N1 --ntasks-per-node=2 --gpus-per-task=1", {"large": 2}),
        ("--ntasks-per-node=2 --gpus-per-task=1", {"large": 2, "spare": 2}),
        ("--exclusive --gres=gpu:1", {"large": 2, "spare": 2}),
        ("-n2 --gpus-per-task=t4:1 --gres=nic:1", {"spare": 2}),
    ],
)
def test_the_pool_has_every_card_of_the_allocation(cluster, request_, expected):
    allocation, gate = cluster.pool(*request_.split(), up=SIMULATE, nodes=",".join(expected))

    assert cards(cluster.home) == expected
    gate.open()
    cluster.finish(allocation)


def test_nodes_with_unequal_cards_keep_them_under_a_new_controller(cluster):
    home = cluster.home
    allocation, end = cluster.pool(
        "-n2",
        "--gpus=3",
        up=SIMULATE,
        nodes="large,spare",
        then="hirsel up\nhirsel status --json > after\nhirsel down",
    )
    assert sorted(cards(home).values()) == [1, 2]
    agents = {node["name"]: node["agent_pid"] for node in home.status()["nodes"]}

    kill(home.controller_pid())
    end.open()

    cluster.finish(allocation)
    after = json.loads((home.folder / "after").read_text())["nodes"]
    assert {node["name"]: node["agent_pid"] for node in after} == agents


def test_the_agents_step_survives_an_out_of_memory_kill(cluster):
    """This Slurm has no OOMKillStep, so the test reads the setting from the running `srun`."""
    cluster.home.env["SLURM_OOM_KILL_STEP"] = "1"
    allocation, gate = cluster.pool(nodes="small")

    processes = map(psutil.Process, cluster.slurm.hosts["small"].pids())
    settings = {each.environ()["SLURM_OOM_KILL_STEP"] for each in processes if each.name() == "srun"}

    assert settings == {"0"}
    gate.open()
    cluster.finish(allocation)


def test_an_arrays_last_task_is_told_from_its_other_tasks(cluster, new_gate, monkeypatch):
    slurm, gates = cluster.slurm, [new_gate() for _ in range(3)]
    cases = "".join(f"{index}) {gate.shell};;\n" for index, gate in enumerate(gates))
    last = cluster.sbatch(f"case $SLURM_ARRAY_TASK_ID in\n{cases}esac", "--array=0-2", "-t30", nodes="large")
    eventually(lambda: slurm.run("squeue", "-h", "-o%T").split() == ["RUNNING"] * 3)
    first, second = (slurm.run("squeue", "-h", "-o%A", "-j", f"{last}_{index}") for index in (0, 1))
    slurm.run("scontrol", "update", f"job={last}_2", "TimeLimit=10")
    monkeypatch.setattr(allocations, "ask", slurm.run)

    assert 500 < allocations.Allocation({"SLURM_JOB_ID": last}).seconds_left() <= 600
    gates[0].open()
    eventually(lambda: slurm.state(first) == "COMPLETED")
    assert not allocations.is_over(last)
    gates[2].open()
    eventually(lambda: allocations.is_over(last))
    assert slurm.state(second) == "RUNNING"
    gates[1].open()
    slurm.until_over(second)


def test_a_heterogeneous_jobs_pool_is_its_first_component_and_knows_its_end(cluster):
    allocation, gate = cluster.pool("-t10", "--mem=600", ":", "-t10", "-wlarge", "--mem=300", nodes="small")

    status = cluster.home.status()

    assert [(node["name"], node["memory_bytes"]) for node in status["nodes"]] == [("small", 600 * 2**20)]
    assert 400 < status["allocation"]["ends_at"] - time.time() <= 600
    gate.open()
    cluster.finish(allocation)


def test_only_a_launcher_may_call_srun(cluster):
    home = cluster.home
    allocation, gate = cluster.pool("--exclusive")
    srun = shutil.which("srun")

    for call in ("srun", f"{srun} --nodes=2 --overlap", "srun --export=NONE --nodelist=large --nodes=1"):
        refusal = home.refused("run", "sh", "-c", f"{call} /usr/bin/touch ran", status=None)
        assert "submit the job with --launcher" in refusal and not (home.folder / "ran").exists()
    eventually(lambda: "touch" not in cluster.slurm.run("squeue", "--steps"))

    nested = ["hirsel", "run", "--launcher", "--each-node", "srun", "-n", "{ranks}", "hostname"]
    assert sorted(home.hirsel("run", "--cpus", "0.5", *nested).stdout.split()) == ["large", "small"]
    batch = ["sbatch", "--parsable", "--nodelist=spare", "--wrap"]
    assert cluster.slurm.until_over(other := home.hirsel("run", *batch, "srun hostname").stdout.strip())
    assert cluster.output(other) == "spare\n"
    gate.open()
    cluster.finish(allocation)
