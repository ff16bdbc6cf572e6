import shlex

import pytest

from hirsel.model.jobs.launchers import launcher_warnings
from hirsel.model.jobs.spec import ResourceRequest


def warnings_for(command, **needs):
    return launcher_warnings([word.encode() for word in shlex.split(command)], ResourceRequest(**needs))


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("/opt/env/bin/torchrun train.py", "torchrun"),
        ("python -u -m torch.distributed.run train.py", "torch.distributed.run"),
        ("accelerate launch train.py", "accelerate launch"),
        ("uv run deepspeed train.py", "deepspeed"),
        ("conda run -n ml torchrun train.py", "torchrun"),
        ("bash -c 'python prepare.py && mpirun -n 2 ./a.out'", "mpirun"),
    ],
)
def test_several_copies_of_a_launcher_are_warned_of(command, launcher):
    [warning] = warnings_for(command, ranks=4)

    assert warning.startswith(f"this starts 4 copies of {launcher}, ")
    assert warnings_for(command, ranks=1) == []


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --strategy deepspeed",
        "python -m train deepspeed",
        "python torchrun_like.py",
        "conda run -n deepspeed python train.py",
        "bash -c 'cd deepspeed && python train.py'",
        "accelerate env",
        "echo torchrun",
    ],
)
def test_a_mere_mention_of_a_launcher_is_not(command):
    assert warnings_for(command, ranks=4) == []


def test_one_launcher_on_each_node_is_fine_if_they_are_told_of_each_other():
    joined = "sh -c 'torchrun --node-rank $RANK train.py'"

    assert warnings_for(joined, each_node=True) == warnings_for(joined, ranks=2, nodes=2) == []
    assert "4 copies" in warnings_for(joined, ranks=4, nodes=2)[0]
    assert "a copy on every node" in warnings_for("torchrun train.py", each_node=True)[0]
