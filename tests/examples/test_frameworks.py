"""The recipes of docs/machines.md. The jobs ask for no card, so a machine's real ones stay hidden."""

import re

import pytest

from rigs.pools import PYTHON, eventually

RESULT = re.compile(r"rank (\d+) of (\d+) on cpu\S*: loss (\S+) -> (\S+), weights sum to (-?\d+\.\d{8})")


def assert_trained_together(text):
    ranks, worlds, firsts, lasts, weights = zip(*RESULT.findall(text), strict=True)
    assert sorted(ranks) == ["0", "1"] and worlds == ("2", "2"), text
    assert weights[0] == weights[1]
    assert max(map(float, lasts)) < 0.1 < min(map(float, firsts))


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "package"), [("ddp", "torch"), ("lightning", "lightning"), ("accelerate", "accelerate")]
)
def test_two_jobs_at_once_each_form_a_world_of_their_own(home, example, gate, name, package):
    script = example(f"{name}/train.py", package)
    home.hirsel("up", "--cpus", 4)
    held = ("sh", "-c", f'echo "port $MASTER_PORT"; {gate.shell}; exec "$@"', "sh")
    jobs = [home.submit("-n", 2, *held, PYTHON, script) for _ in range(2)]
    ports = {eventually(lambda job=job: re.search(r"port (\d+)\n", home.logs(job)))[1] for job in jobs}
    gate.open()

    assert len(ports) == 2
    for job in jobs:
        home.hirsel("wait", job, timeout=300)
        logs = [home.logs(job, "--rank", rank) for rank in (0, 1)]
        # A copy that a framework started for itself would report in its parent's log.
        assert [[found[0] for found in RESULT.findall(log)] for log in logs] == [["0"], ["1"]]
        assert_trained_together("".join(logs))


def test_a_lone_rank_can_run_torchrun_on_its_own_port(home, example):
    script = example("ddp/train.py", "torch")
    line = f'torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port "$MASTER_PORT" "{script}"'

    done = home.hirsel("run", "sh", "-c", line, env={"GLOO_SOCKET_IFNAME": "lo"})

    assert_trained_together(done.stdout)
    assert "hirsel: warning" not in done.stderr
