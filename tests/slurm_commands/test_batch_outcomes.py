"""How the scheduler judges a batch job, whose ranks after the first only hold their nodes."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from hirsel.model.messages import Stop
from hirsel.model.records import StopRequest
from hirsel.scheduling.state import events
from hirsel.slurm_commands import srun
from rigs.core import node, pool_of, sent, submitted


@pytest.fixture
def pool():
    pool = pool_of(node("n10"), node("n2"))
    pool.handle(events.Submitted(1, "ada", replace(submitted(1, nodes=2).spec, batch=True)))
    pool.run(1)
    return pool


def test_its_nodes_are_in_slurms_order(pool):
    assert [rank.place.node for rank in pool.task(1).attempt.ranks] == ["n2", "n10"]


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_it_ends_as_its_script_did(pool, code, state):
    assert sent(pool.end(1, rank=0, code=code), Stop)
    pool.end(1, rank=1, code=143, signal=15)
    assert (pool.task(1).state, pool.task(1).attempt.exit_code) == (state, code)


def test_a_fault_after_the_script_has_succeeded_does_not_run_it_again(pool):
    pool.end(1, rank=0)
    pool.end(1, rank=1, code=None, halt=StopRequest("fault", "its keeper was lost"))
    assert (pool.task(1).state, len(pool.task(1).attempts)) == ("succeeded", 1)


def test_a_fault_while_the_script_runs_requeues_it(pool):
    pool.end(1, rank=1, code=None, halt=StopRequest("fault", "its keeper was lost"))
    pool.end(1, rank=0, code=143, signal=15)
    assert len(pool.task(1).attempts) == 2


def test_srun_waits_for_a_job_whose_start_is_not_yet_known():
    answers = [{"state": state, "ranks": [{}]} for state in ("queued", "running")]
    line = SimpleNamespace(persist=lambda method, path: answers.pop(0))
    assert srun._running_job(line, "1")["state"] == "running"
