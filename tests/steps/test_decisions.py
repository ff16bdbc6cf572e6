"""What a step asks for, where its tasks go, and how their output is written, without any process."""

import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hirsel.model.errors import BadRequest
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.model.steps import StepRequest
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.steps import step_environment
from hirsel.scheduling.placement.step_layout import lay_out
from hirsel.slurm_commands import main
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.steps import flags, tasks
from hirsel.slurm_commands.steps.request import check_gpu_type, job_defaults, step_request
from hirsel.slurm_commands.steps.streams import Streams

CARDS = tuple(DeviceAssignment(f"GPU-{n}", f"GPU-{n}", "whole", 1) for n in range(2))
PLACES = [Placement(name, 4000, 1000 * 2**20, CARDS) for name in "abc"]


def options(line):
    return dict(flags.FLAGS.parse(line.split())[0])


def place(line, taken=(), **variables):
    env = {f"SLURM_{name}": str(value) for name, value in ({"NNODES": 3} | variables).items()}
    request = step_request(options(line), job_defaults(env, {}), "abc", "step")
    return lay_out(msgspec.convert(request, StepRequest), PLACES, taken)


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("", {}, {0: 1, 1: 1, 2: 1}),
        ("", {"NTASKS": 7}, {0: 3, 1: 2, 2: 2}),
        ("-N2", {"NTASKS_PER_NODE": 2}, {0: 2, 1: 2}),
        ("-n2", {"NTASKS": 6}, {0: 1, 1: 1}),
        ("-w c", {}, {2: 1}),
        ("-n2 -w c", {}, {2: 2}),
        ("-N2 -w c", {}, {0: 1, 2: 1}),
        ("-N1 -w b,c", {}, {1: 1}),
        ("-x a", {}, {1: 1, 2: 1}),
        ("-N1 -r2", {}, {2: 1}),
        ("-N2-9", {}, {0: 1, 1: 1, 2: 1}),
        ("-N1 -n9 -O", {}, {0: 9}),
        ("--gpus=4 --gpus-per-task=1", {}, {0: 2, 1: 1, 2: 1}),
        ("-N1 --gres=gpu:2 --ntasks-per-gpu=2", {}, {0: 4}),
    ],
)
def test_tasks_are_spread_over_the_nodes(line, variables, expected):
    assert {part.rank: part.tasks for part in place(line, **variables)} == expected


@pytest.mark.parametrize(
    ("line", "variables", "together"),
    [
        ("", {}, False),
        ("--exact", {}, False),
        ("--exact --gres=gpu:1", {}, True),
        ("-c2 --gres=none", {}, True),
        ("-c3 --gres=none", {}, False),
        ("--exact", {"GPUS_PER_TASK": "t4:1"}, True),
        ("--exact --gres=none", {"MEM_PER_NODE": 1000}, False),
        ("--exact --gres=none --mem=500", {"MEM_PER_NODE": 1000}, True),
        ("--exact --gres=none", {"MEM_PER_CPU": 250}, True),
        ("--overlap", {"MEM_PER_NODE": 1000}, True),
    ],
)
def test_two_steps_share_a_node_when_slurms_would(line, variables, together):
    first = place(line := f"-n1 -w a {line}", **variables)
    assert bool(place(line, first, **variables)) == together


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-n13", "More processors"),
        ("-c5", "More processors"),
        ("-N4", "Only allocated 3 nodes"),
        ("--gres=gpu:3", "Invalid generic resource"),
        ("-n7 --gpus-per-task=1", "Invalid generic resource"),
        ("--mem=2G", "Memory specification"),
        ("-w d", "no node 'd'"),
        ("-x a,b,c", "not available"),
        ("--mpi=cray", "--mpi=cray"),
    ],
)
def test_a_step_that_can_never_fit_is_refused(line, cause):
    with pytest.raises((BadRequest, SlurmError), match=cause):
        place(line)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.integers(0, 1))))
def test_steps_never_take_more_than_the_job_holds(asked):
    taken = []
    for nodes, each, cpus, gpus in asked:
        parts = place(f"-N{nodes} -n{nodes * each} -c{cpus} --gpus-per-task={gpus}", taken) or []
        assert sum(part.tasks for part in parts) in (0, nodes * each)
        taken += parts
    for rank in range(3):
        cards = [card for part in taken if part.rank == rank for card in part.cards]
        assert len(cards) == len(set(cards)) and sum(x.cpus for x in taken if x.rank == rank) <= 4


def test_cleared_variables_leave_the_jobs_own_counts():
    noted = {"slurm.ntasks": "4", "slurm.nodes": "2", "slurm.mem": "100"}
    assert job_defaults({}, noted) == {"ntasks": 4, "mem": 100}
    assert job_defaults({"SLURM_NNODES": "2"}, noted) == {"nodes": 2}


def test_a_type_of_gpu_must_be_the_jobs():
    check_gpu_type(options("--gres=gpu:rtx_4090:1"), ["gpu:2", "NVIDIA GeForce RTX 4090"])
    with pytest.raises(SlurmError, match="no GPU of type 'a100'"):
        check_gpu_type(options("--gpus=a100:1"), ["gpu:2", "Tesla T4"])


@pytest.mark.parametrize(
    ("line", "per_task", "seen"),
    [
        ("", None, [[4, 5], [4, 5]]),
        ("", 1, [[4], [5]]),
        ("--gpu-bind=none", 1, [[4, 5], [4, 5]]),
        ("--gpu-bind=single:2", None, [[4], [4]]),
        ("--gpu-bind=verbose,map_gpu:1,0", None, [[5], [4]]),
    ],
)
def test_each_task_sees_the_cards_that_it_is_bound_to(line, per_task, seen):
    binding = tasks.binding_of(options(line), per_task, None)
    assert [binding(local, [4, 5]) for local in range(2)] == seen


def test_a_task_has_its_own_nodes_defaults_and_the_users_choices():
    first, second = {b"HIRSEL_NODE": b"a", b"OWN": b"1"}, {b"HIRSEL_NODE": b"b", b"UNSET": b"1"}
    for env, interface in ((first, b"eth0"), (second, b"ib0")):
        for name in (b"GLOO_SOCKET_IFNAME", b"NCCL_SOCKET_IFNAME", b"OMP_NUM_THREADS"):
            add_default(env, name, interface)
    env = step_environment(first | {b"NCCL_SOCKET_IFNAME": b"chosen"}, second, 2)
    del env[b"HIRSEL_ADDED"]
    assert env == {b"HIRSEL_NODE": b"b", b"OWN": b"1", b"OMP_NUM_THREADS": b"2"} | {
        b"GLOO_SOCKET_IFNAME": b"ib0",
        b"NCCL_SOCKET_IFNAME": b"chosen",
    }


def test_lines_of_tasks_do_not_mix_and_are_labelled(tmp_path):
    streams = Streams(options("-l -i none -o out"), 11, False, lambda name, _: str(tmp_path / name))
    assert streams.files_of(0) == streams.files_of(10) == {"input": os.devnull}
    for task, data in ((0, b"one"), (10, b"a\nb\n50%\r"), (0, b" line\nrest"), (10, b"done\n")):
        streams.write(task, 1, data)
    streams.finish(0), streams.finish(10)
    assert (tmp_path / "out").read_bytes() == b"10: a\n10: b\n10: 50%\r 0: one line\ndone\n 0: rest\n"


@pytest.mark.parametrize(
    "flag",
    ["--multi-prog", "--task-prolog=x", "--distribution=arbitrary", "--gpu-bind=mask_gpu:1", "--begin=now"],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flag, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert main.run("srun", [flag, "true"]) == 1
    assert f"srun: error: {flag.partition('=')[0]}" in capsys.readouterr().err


def test_a_heterogeneous_step_is_refused(capsys):
    assert main.run("srun", ["-n1", "server", ":", "-n2", "client"]) == 1
    assert "heterogeneous steps" in capsys.readouterr().err
