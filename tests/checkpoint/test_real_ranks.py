"""Real MPI and gloo ranks that are killed, hang, or are told to stop."""

import re
import threading

import pytest
from checkpoint.folders import is_at, state_at, steps_in
from checkpoint.launching import finished
from checkpoint.threads import on_ranks, resume

from hirsel.checkpoint import Checkpointer, RankLost
from hirsel.checkpoint.ranks.channel import Channel
from rigs.needs import slow
from rigs.pools import eventually

STAGES = {
    "saving": 2,
    "copying the state": 2,
    "starting a save": 2,
    "writing the shards": 2,
    "copying the shards to other disks": 2,
    "making the manifest": 2,
    "writing the manifest": 3,
    "removing old checkpoints": 3,
}
"""The step that is left when a rank dies at the end of each stage of saving step 3."""


def starts(output):
    return [match[1] for match in re.finditer(r"starts from (\w+)", output)]


@pytest.fixture(params=["mpi", "gloo"])
def ranks(request, launch):
    return getattr(launch, request.param)


def test_private_disks_resume_at_other_counts_with_one_disk_lost(ranks, tmp_path):
    assert starts(finished(ranks(3, "counting.py", tmp_path / "disk{rank}", 2))) == ["None"] * 3

    assert starts(finished(ranks(2, "counting.py", tmp_path / "disk{rank}", 4))) == ["2"] * 2


@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_killed_at_any_stage_of_a_save_leaves_a_whole_checkpoint(launch, tmp_path, stage):
    finished(launch.mpi(2, "counting.py", tmp_path / "disk{rank}", 9, stage, 1, 2), None)

    def check(comm):
        state = state_at(0, comm.rank, 2)
        step = resume(state, tmp_path / f"disk{comm.rank}", comm).step
        return step, is_at(state, step, comm.rank, 2)

    assert on_ranks(2, check) == [(STAGES[stage], True)] * 2


def test_gloo_ranks_name_one_that_was_killed_in_the_background(launch, path):
    output = finished(launch.gloo(3, "counting.py", path, 9, "writing the shards", 1, 2), None)

    assert output.count("RankLost: rank 1 did not answer") >= 2, output
    assert steps_in(path) == [1, 2]


def test_the_save_that_lost_a_rank_is_believed_over_the_vote_that_missed_two(path, monkeypatch):
    voted = threading.Event()

    def commit(*_):
        voted.wait()
        raise RankLost("rank 1 did not answer")

    def vote(*_):
        voted.set()
        raise RankLost("ranks 1, 2 did not answer")

    monkeypatch.setattr("hirsel.checkpoint.saving.saver.commit", commit)
    with pytest.raises(RankLost, match="rank 1 did"), Checkpointer({}, path, comm=False) as checkpoints:
        checkpoints.save(1)
        monkeypatch.setattr(Channel, "vote", vote)
        checkpoints.reached(2)


def test_a_rank_that_hangs_is_named_by_the_deadline(ranks, path):
    run = ranks(3, "counting.py", path, 9, "hang", 2, 1)

    eventually(lambda: "RankLost: rank 2 did not answer" in run.output(), 120)


def test_sigterm_to_one_rank_stops_all_at_one_saved_step(ranks, path):
    output = finished(ranks(3, "counting.py", path, 10**6, "term", 1, 5), 143)

    (step,) = steps_in(path)
    assert 5 < step < 40 and f"with step {step} saved" in output
    assert resume(state := state_at(0), path).step == step and is_at(state, step)


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=slow), "fsdp"])
def test_training_resumes_bit_for_bit_and_to_rounding_at_another_count(launch, tmp_path, kind):
    def train(count, name, steps, dropout):
        output = finished(launch.gloo(count, "training.py", kind, tmp_path / name, steps, dropout))
        return re.search(r"result (\w+) (\w+) (\S+)", output).groups()

    _, unbroken, _ = train(3, "unbroken", 12, 0.2)
    train(3, "broken", 5, 0.2)
    assert train(3, "broken", 12, 0.2)[:2] == ("5", unbroken)

    train(3, "moved", 5, 0)
    resumed, _, norm = train(2, "moved", 12, 0)
    assert (resumed, float(norm)) == ("5", pytest.approx(float(train(1, "alone", 12, 0)[2]), rel=1e-9))
