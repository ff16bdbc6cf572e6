"""Any rank count, and any way of cutting the arrays."""

import itertools
import random
import re

import numpy as np
import pytest
from checkpoint.folders import generations
from checkpoint.threads import error_on_ranks, on_ranks, resume, save

from hirsel.checkpoint import Checkpointer, CheckpointError, Mismatch, PerRank, Sampler, Sharded, Unstorable
from hirsel.checkpoint.format.boxes import Box, flaw_in_cover, whole_of
from hirsel.model.errors import BadRequest


def cut_up(chance, shape, count):
    """Boxes of any shape that cover the whole. Some may be empty."""
    boxes = [whole_of(shape)]
    while len(boxes) < count:
        box, axis = boxes.pop(chance.randrange(len(boxes))), chance.randrange(len(shape))
        at = chance.randint(0, box.shape[axis])
        for skip, length in ((0, at), (at, box.shape[axis] - at)):
            start, size = list(box.start), list(box.shape)
            start[axis], size[axis] = start[axis] + skip, length
            boxes.append(Box(tuple(start), tuple(size)))
    chance.shuffle(boxes)
    return boxes


def random_layout(chance, shape, ranks):
    """Replicated, sharded, or sharded with some ranks holding the same box."""
    if chance.random() < 0.3:
        return None
    boxes = cut_up(chance, shape, chance.choice([ranks, ranks, chance.randint(1, ranks)]))
    return [boxes[rank % len(boxes)] for rank in range(ranks)]


def held(whole, layout, rank, order):
    if layout is None:
        return whole.copy(order)
    return Sharded(
        whole[layout[rank].slices_in(whole_of(whole.shape))].copy(order), whole.shape, layout[rank].start
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_resumes_in_any_other(tmp_path, seed):
    chance = random.Random(seed)
    before, after = chance.randint(1, 6), chance.randint(1, 6)
    wholes = []
    for _ in range(chance.randint(1, 6)):
        shape = chance.choice(
            [(700, 450), (400_000,), tuple(chance.randint(0, 9) for _ in range(3)), (7,), (5, 40)]
        )
        numbers = np.random.default_rng(seed).integers(1, 100, shape)
        wholes.append(numbers.astype(chance.choice(["u1", "i2", "f4", "f8", "c16", "S3"])))
    old, new = ([random_layout(chance, whole.shape, ranks) for whole in wholes] for ranks in (before, after))
    orders, disks = chance.choices("CF", k=2), chance.randint(1, min(before, after))

    def state(arrays, layouts, rank, order):
        return {index: held(array, layouts[index], rank, order) for index, array in enumerate(arrays)}

    def restored(comm):
        live = state(map(np.zeros_like, wholes), new, comm.rank, orders[1])
        assert resume(live, tmp_path / str(comm.rank % disks), comm).ranks == before
        for index, right in state(wholes, new, comm.rank, "C").items():
            assert np.array_equal(getattr(live[index], "value", live[index]), getattr(right, "value", right))

    on_ranks(
        before, lambda c: save(state(wholes, old, c.rank, orders[0]), tmp_path / str(c.rank % disks), 1, c)
    )
    on_ranks(after, restored)


@pytest.mark.parametrize("seed", range(5))
def test_the_check_of_a_cover_agrees_with_counting(seed):
    chance, verdicts = random.Random(seed), set()
    for _ in range(300):
        shape = tuple(chance.randint(1, 4) for _ in range(chance.randint(1, 3)))
        boxes = cut_up(chance, shape, chance.randint(1, 6))
        box = boxes.pop()
        boxes.append(
            Box(tuple(chance.randint(0, n - m) for n, m in zip(shape, box.shape, strict=True)), box.shape)
        )
        counts = np.zeros(shape)
        for box in boxes:
            counts[box.slices_in(whole_of(shape))] += 1
        verdicts.add(verdict := flaw_in_cover(shape, tuple(boxes)) is None)
        assert verdict == (counts == 1).all()
    assert verdicts == {True, False}


def rows(comm, fill):
    first, end = 1200 * comm.rank // comm.size, 1200 * (comm.rank + 1) // comm.size
    return Sharded(np.full((end - first, 2048), fill), (1200, 2048), (first, 0))


@pytest.mark.parametrize("ranks", [3, 1, 6])
def test_a_rank_reads_only_what_it_needs(path, ranks):
    def share_read(comm):
        state = {"field": rows(comm, 0.0)}
        read = resume(state, path, comm).bytes_read
        assert state["field"].value.all()
        return read / state["field"].value.nbytes

    on_ranks(4, lambda comm: save({"field": rows(comm, 1.0)}, path, 1, comm))

    assert all(1 <= share < 1.1 for share in on_ranks(ranks, share_read))


def test_replicated_arrays_are_written_once_and_evenly(path):
    state = {"large": np.ones((1000, 1000)), "small": [np.ones(5000) for _ in range(100)]}
    on_ranks(4, lambda comm: save(state, path, 1, comm))

    sizes = [file.stat().st_size for file in generations(path)[0].glob("rank-*")]
    assert len(sizes) == 4 and all(2.9e6 < size < 3.1e6 for size in sizes)


def test_what_differs_between_ranks_is_named_once_and_not_lost(path, caplog):
    def state(rank):
        return {"same": np.ones(9), "oops": np.full((600, 600), rank + 1.0), "plain": {"loss": rank, "n": 1}}

    def save_twice(comm):
        with Checkpointer(state(comm.rank), path, comm=comm) as checkpoints:
            checkpoints.save(1)
            checkpoints.save(2)

    def restored(comm):
        resume(live := state(9), path, comm)
        return np.unique(live["oops"]).tolist(), live["plain"]["loss"]

    on_ranks(3, save_twice)
    assert caplog.text.count("the ranks differ in 'oops', 'plain.loss'.") == 1

    assert on_ranks(3, restored) == [([1], 0), ([2], 1), ([3], 2)]
    assert on_ranks(2, restored) == [([1], 0), ([1], 0)]
    assert "every rank now has rank 0's 'oops', 'plain.loss'" in caplog.text


def test_an_array_that_starts_to_differ_later_is_caught(path):
    def run(comm):
        with Checkpointer(state := {"a": np.zeros((600, 600))}, path, comm=comm) as checkpoints:
            checkpoints.save(1)
            state["a"][-1, -1] = comm.rank
            checkpoints.save(2)
            state["a"][-1, -1] = 9
            checkpoints.maybe_resume()
        return state["a"][-1, -1]

    assert on_ranks(3, run) == [0, 1, 2]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (lambda rank: {"a": np.ones(2 + rank)}, "'a' is float64 (3,), but on rank 0 it is float64 (2,)"),
        (lambda rank: {f"layer{rank}": np.ones(2)}, "not every rank has 'layer0'"),
        (lambda rank: {"a": Sharded(np.ones(3), (5,), (2 * rank,))}, "'a': the ranks' shards overlap"),
        (lambda rank: {"a": open if rank else 1}, "cannot save 'a'"),
    ],
)
def test_one_ranks_bad_state_is_refused_by_all(path, state, words):
    assert words in error_on_ranks(2, Unstorable, lambda comm: save(state(comm.rank), path, 1, comm))


def test_ranks_that_are_out_of_step_are_told_so(path):
    def run(comm):
        with Checkpointer({}, path, comm=comm) as checkpoints:
            checkpoints.save(1) if comm.rank else checkpoints.maybe_resume()

    assert "different steps, from 0 to 1" in error_on_ranks(
        2, Unstorable, lambda c: save({}, path, c.rank, c)
    )
    with pytest.raises(CheckpointError, match="every rank must make the same calls"):
        on_ranks(2, run)


def test_one_ranks_mismatch_leaves_every_rank_unchanged(path):
    states = [{"a": np.zeros(2), "own": PerRank(np.zeros(2 + rank))} for rank in range(2)]
    on_ranks(2, lambda comm: save({"a": np.ones(2), "own": PerRank(np.ones(2))}, path, 1, comm))

    message = error_on_ranks(2, Mismatch, lambda comm: resume(states[comm.rank], path, comm))

    assert re.search(r"'own' has the shape \(3,\).*on rank 1", message)
    assert not any(state["a"].any() or state["own"].value.any() for state in states)


def test_per_rank_values_need_a_rule_at_another_count(path):
    def deal(olds, rank, ranks):
        return np.concatenate(olds)[rank::ranks]

    def restored(resize):
        def run(comm):
            resume(state := {"particles": PerRank(np.empty(0, int), resize)}, path, comm)
            return state["particles"].value.tolist()

        return run

    on_ranks(3, lambda c: save({"particles": PerRank(np.arange(c.rank + 1) + 10 * c.rank)}, path, 1, c))

    assert on_ranks(3, restored(None)) == [[0], [10, 11], [20, 21, 22]]
    assert on_ranks(2, restored(deal)) == [[0, 11, 21], [10, 20, 22]]
    assert on_ranks(2, restored("first")) == [[0], [0]]
    assert on_ranks(2, restored("reset")) == [[], []]
    assert "'particles' is a PerRank saved by 3 ranks" in error_on_ranks(2, Mismatch, restored(None))


@pytest.mark.parametrize("before", [1, 2])
def test_new_ranks_get_distinct_repeatable_streams_and_shared_ones_stay_shared(path, before):
    def state(rank, seed):
        own = [
            np.random.default_rng(seed + rank),
            random.Random(seed + rank),
            np.random.RandomState(seed + rank),
        ]
        return {"own": own, "shared": np.random.default_rng(seed)}

    def draws(state):
        return [each.random() for each in state["own"]], state["shared"].random()

    def restored(seed):
        return lambda comm: resume(live := state(comm.rank, seed), path, comm) and draws(live)

    on_ranks(before, lambda comm: save(state(comm.rank, 0), path, 1, comm))
    results = on_ranks(5, restored(50))

    assert results == on_ranks(5, restored(70))
    assert results[:before] == [draws(state(rank, 0)) for rank in range(before)]
    assert len({number for own, _ in results for number in own}) == 15
    assert len({shared for _, shared in results}) == 1


def test_stopped_after_any_step_a_run_sees_the_same_samples(tmp_path):
    def run(ranks, folder, total):
        def rank(comm):
            sampler = Sampler(10, batch_size=4, seed=3, comm=comm)
            with Checkpointer({"sampler": sampler}, tmp_path / folder, comm=comm) as checkpoints:
                return [next(sampler) for _ in checkpoints.steps(total)]

        return [sorted(itertools.chain(*step)) for step in zip(*on_ranks(ranks, rank), strict=True)]

    unbroken = run(2, "unbroken", 10)
    assert [step for total in range(1, 11) for step in run(1 + total % 4, "broken", total)] == unbroken


def test_each_epoch_has_every_sample_once_in_a_new_order(path):
    sampler = Sampler(range(10), batch_size=4, comm=False)
    epochs = np.reshape([next(sampler) for _ in range(10)], (4, 10))

    assert (np.sort(epochs) == np.arange(10)).all() and len(set(map(bytes, epochs))) == sampler.epoch == 4
    assert next(Sampler(3, batch_size=5, shuffle=False, comm=False)) == [0, 1, 2, 0, 1]
    save({"sampler": sampler}, path)
    with pytest.raises(Mismatch, match="the data has 11 samples, and had 10"):
        resume({"sampler": Sampler(11, 4, comm=False)}, path)
    assert "from 3" in error_on_ranks(3, BadRequest, lambda comm: Sampler(10, 2, comm=comm))
