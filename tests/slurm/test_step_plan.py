"""The steps that are planned from `scontrol`'s listing, in the forms of releases that the rig lacks."""

import pytest

from hirsel.slurm.job_details import parse_job_details
from hirsel.slurm.step_plan import plan_steps


def record(job, request, **gres_by_node):
    lines = [f"     Nodes={node} CPU_IDs=0-3 Mem={job} GRES={gres}" for node, gres in gres_by_node.items()]
    return "\n".join([f"JobId={job} JobName=pool", *lines, *(f"   {each}" for each in request.split()), "\n"])


def planned(request, **gres_by_node):
    details = parse_job_details(record(7, request, **gres_by_node), "7", lambda nodes: [nodes])
    return [" ".join(plan.options) for plan in plan_steps(list(gres_by_node), details)]


@pytest.mark.parametrize(
    "request_",
    [
        "TresPerTask=gres:gpu:1",
        "TresPerTask=cpu=4,gres/gpu=1",
        "TresPerSocket=gres/gpu:a100:2",
    ],
)
def test_the_step_names_the_gpus_that_it_would_not_inherit(request_):
    steps = planned(request_, a="gpu:a100:4(IDX:0-1,4,6)", b="gpu:a100:3(IDX:0-2),gpu:1g.10gb:1(IDX:3)")

    assert steps == ["--nodes=2 --ntasks=2 --gres=gpu:4"]


@pytest.mark.parametrize(
    "request_", ["TresPerNode=gres/gpu:2", "TresPerNode=gres:gpu:2080:2", "TresPerTask=cpu=4"]
)
def test_the_step_inherits_a_request_that_is_complete_or_has_no_gpus(request_):
    assert planned(request_, a="gpu:2(IDX:0-1)", b="gpu:2(IDX:0-1)") == ["--nodes=2 --ntasks=2"]


def test_unequal_nodes_get_steps_of_their_own_and_keep_their_other_resources():
    request = "TresPerJob=gres/gpu:5 TresPerNode=gres/gpumem:10G"

    steps = planned(request, a="gpu:4(IDX:0-3)", b="gpu:1(IDX:0)")

    assert steps == [
        "--nodes=1 --ntasks=1 --nodelist=a --gpus=4 --gres=gpumem:10G",
        "--nodes=1 --ntasks=1 --nodelist=b --gpus=1 --gres=gpumem:10G",
    ]


def test_a_node_without_gpus_asks_for_none():
    steps = planned("TresPerJob=gres/gpu:1", a="gpu:1(IDX:0)", b="")

    assert steps[1] == "--nodes=1 --ntasks=1 --nodelist=b --gres=none"


def test_only_the_jobs_own_record_counts():
    listing = record(70, "", a="gpu:3(IDX:0-2)") + record(7, "", a="gpu:1(IDX:3)") + record(8, "", b="")

    details = parse_job_details(listing, "7", lambda nodes: [nodes])

    assert (details.memory_mib, details.gpus) == ({"a": 7}, {"a": 1})
