"""The judge passes a sound record, and fails each doctored one by the right check alone."""

from collections import Counter
from pathlib import Path

import pytest
from soak.judge import CELLS, LEFTOVERS, MIB, Evidence, judge
from soak.plan import LONG, RESTARTS, WEIGHTS, plan
from soak.record import lives_in
from soak.sabotage import DEFECTS, with_defect

import hirsel


def began(who, job="j", attempt=1, **facts):
    return {"who": who, "did": "began", "job": job, "attempt": f"1#{attempt}", **facts}


def ran(who):
    return {"who": who, "did": "ran"}


def finished(who, result=None):
    return {"who": who, "did": "finished", "result": result}


def failed_checks(*lines, **evidence):
    return list(judge(Evidence(lives_in(lines), **evidence)))


def test_a_job_is_lost_unless_every_rank_of_one_attempt_finished():
    accepted = {"j": ("gang", 1)}
    first = [began("a", ranks=2), began("b", rank=1, ranks=2), finished("a")]
    second = [began("c", attempt=2, ranks=2), began("d", attempt=2, rank=1, ranks=2), finished("d")]

    assert failed_checks(accepted=accepted) == ["lost"]
    assert failed_checks(*first, *second, accepted=accepted) == ["lost"]
    assert failed_checks(*first, *second, finished("c"), accepted=accepted) == []


@pytest.mark.parametrize("second", [{"attempt": 2}, {"attempt": 2, "rank": 1}, {"attempt": 1}])
def test_one_late_line_is_an_overlap(second):
    assert failed_checks(began("a"), ran("a"), began("b", **second), ran("b")) == []
    assert failed_checks(began("a"), began("b", **second), ran("a"), ran("b")) == ["overlap"]


def test_the_ranks_of_one_attempt_and_other_jobs_may_run_together():
    assert failed_checks(began("a"), began("b", rank=1), began("c", "k", 2), ran("a"), ran("b")) == []


def test_a_card_is_shared_up_to_its_size_and_any_other_device_never():
    def holding(device, *sizes):
        lines = [began(at, f"j{at}", slices={device: size}) for at, size in enumerate(sizes)]
        return failed_checks(*lines, *map(ran, range(len(sizes))), cards={"card": 80})

    assert holding("card", 30, 50) == holding("instance", 5) == []
    assert holding("card", 30, 30, 30) == holding("instance", 0, 0) == ["slice"]


def test_a_device_may_pass_from_one_holder_to_the_next_but_not_vanish():
    lines = [began("a", slices={"x": 1}), ran("a"), began("b", "k", slices={"x": 1})]

    assert failed_checks(*lines, ran("b")) == []
    assert failed_checks(*lines, {"who": "b", "did": "missed", "device": "x"}) == ["slice"]


def test_a_result_is_right_to_the_last_bit():
    cells = range(CELLS)
    for step in range(50):
        cells = [(3 * cell + step) % 2**64 for cell in cells]

    def ending(error):
        ranks = [began("a", ranks=2), began("b", rank=1, ranks=2)]
        results = [finished("a", sum(cells[:9])), finished("b", sum(cells[9:]) + error)]
        return failed_checks(*ranks, *results, accepted={"j": ("checkpointing-mpi", 50)})

    assert (ending(0), ending(1)) == ([], ["result"])


@pytest.mark.parametrize("kind", LEFTOVERS)
def test_anything_left_fails(kind):
    assert failed_checks(left={each: [] for each in LEFTOVERS} | {kind: ["one"]}) == [kind]


def test_memory_that_rose_fails_even_if_a_restart_gave_it_back():
    assert failed_checks(memory={"agent": [80 * MIB, 85 * MIB, 20 * MIB]}) == []
    assert failed_checks(memory={"agent": [80 * MIB, 100 * MIB, 80 * MIB]}) == ["memory"]


def test_the_pools_own_account_and_logs_can_only_count_against_it():
    assert failed_checks(unsuccessful={"j": "failed"}) == ["account"]
    assert failed_checks(logs={"a": "ready", "b": "Traceback (most recent call last):"}) == ["traceback"]


def test_a_seed_gives_one_plan_with_every_kind_and_a_calm_end():
    faults = plan(1000, seed=7, gap=1)

    assert faults == plan(1000, seed=7, gap=1) != plan(1000, seed=8, gap=1)
    assert Counter(fault.kind for fault in faults[: len(WEIGHTS)]) == dict.fromkeys(WEIGHTS, 1)
    assert not any(fault.kind in RESTARTS for fault in faults[800:])
    assert next(fault.lasts for fault in faults if fault.kind == "cut network") >= LONG


@pytest.mark.parametrize("check", DEFECTS)
def test_each_defect_still_fits_the_source(check):
    package, defect = Path(hirsel.__file__).parent, DEFECTS[check]

    compile(text := with_defect(package, defect), defect.file, "exec")

    assert text != (package / defect.file).read_text()
