"""The judge passes a sound record, and fails each doctored one by the right check alone."""

from collections import Counter
from pathlib import Path

import pytest
from soak.judge import CELLS, LEFTOVERS, MIB, Accepted, Evidence, Restore, judge, log_in, runs_in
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
    accepted = {"j": Accepted("gang", 1)}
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
        return failed_checks(*ranks, *results, accepted={"j": Accepted("checkpointing-mpi", 50)})

    assert (ending(0), ending(1)) == ([], ["result"])


def test_a_trainer_ends_with_the_weights_of_an_unbroken_run():
    evidence = {"accepted": {"j": Accepted("lightning", 1)}, "weights": {"lightning": "ab"}}

    assert failed_checks(began("a"), finished("a", "ab"), **evidence) == []
    assert failed_checks(began("a"), finished("a", "ac"), **evidence) == ["weights"]


def test_a_job_runs_as_its_user_with_the_code_that_was_submitted():
    accepted = {"j": Accepted("snapshot", 1, user="bob", code="ab")}

    assert failed_checks(began("a", user="bob"), finished("a", "ab"), accepted=accepted) == []
    assert failed_checks(began("a", user="root"), finished("a", "ab"), accepted=accepted) == ["user"]
    assert failed_checks(began("a", user="bob"), finished("a", "ac"), accepted=accepted) == ["snapshot"]


def test_a_restore_may_lose_only_later_jobs_and_repeats_none_that_had_succeeded():
    restores, lines = [Restore(2, {"j"}, range(5, 9))], [began("a", "j.3"), finished("a")]

    assert failed_checks(*lines, restores=restores, accepted={"k": Accepted("serial", 1, id=5)}) == []
    assert failed_checks(*lines, restores=restores, accepted={"k": Accepted("serial", 1, id=4)}) == ["lost"]
    assert failed_checks(*lines, began("b", "j.3"), restores=restores) == ["repeat"]


def test_the_pools_times_do_not_jump():
    assert failed_checks(began("a", at=10_000), times={"j": (9999, 10_060)}) == []
    assert failed_checks(began("a", at=10_000), times={"j": (2799, 10_060)}) == ["clock"]


@pytest.mark.parametrize(
    ("kept", "sound"),
    [("0123", True), ("0-3", True), ("-3", True), ("013", False), ("012", False), ("012-23", False)],
)
def test_a_log_may_lack_only_what_it_says_was_dropped(kept, sound):
    who, notice = "a" * 12, "hirsel: 1 KiB of standard output were dropped here"
    log = "\n".join(notice if each == "-" else f"{who} {each} {'.' * 200}" for each in kept)

    assert failed_checks(began(who), finished(who, 4), outputs={"j": runs_in(log)}) == ["output"] * (
        not sound
    )


@pytest.mark.parametrize("stream", ["input", "output"])
def test_a_command_and_its_caller_agree_on_its_streams(stream):
    left = {"who": "a", "did": "left", "input": "i", "output": "o"}

    assert failed_checks(began("a"), left, left | {"did": "heard"}) == []
    assert failed_checks(began("a"), left, left | {"did": "heard", stream: "x"}) == ["step"]


@pytest.mark.parametrize(
    ("job", "card", "sound"), [("j", "x", True), ("k", "y", True), ("j", "y", False), ("k", "x", False)]
)
def test_a_booked_card_is_for_the_reservations_job_alone(job, card, sound):
    booking, start = began("r", "booking-1", card="x", own="j"), began("a", job, slices={card: 1})

    assert failed_checks(booking, start, ran("r")) == ["booking"] * (not sound)
    assert failed_checks(booking, ran("r"), start) == []


def test_an_attempt_that_ends_in_mid_line_does_not_tear_the_first_line_of_the_next():
    def answer(text, **facts):
        return {"chunks": [{"stream": "stdout", "data": text.encode()}], **facts}

    who, dots = "a" * 12, "." * 100
    answers = answer("torn", attempt_over=True), answer(f"{who} 0 {dots}"), answer(f"{dots}\n")

    assert runs_in(log_in(answers)) == [[who, 0, 0]]


def test_the_job_of_an_earlier_reservation_must_make_way():
    bookings = began("q", "booking-1", card="x", own="k"), began("r", "booking-2", card="x", own="j")
    earlier, own = began("a", "k", slices={"x": 1}), began("b", "j", slices={"x": 1})

    assert failed_checks(*bookings, earlier, own, ran("r")) == []
    assert failed_checks(*bookings, own, earlier, ran("r")) == ["booking"]
    assert failed_checks(*bookings, earlier, finished("a"), own, ran("r")) == ["booking"]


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
