"""These tests cover the self-test's decisions for cases that the stand-in drivers do not produce."""

import pytest

from hirsel.model.units import GIB
from hirsel.selftest.placement import plan_share
from hirsel.selftest.results import CheckFailed, CheckSkipped
from hirsel.selftest.verdicts import judge_identity, judge_resume

INSTANCE = {"kind": "mig", "uuid": "MIG-bbbb", "card_uuid": "GPU-aaaa"}
SEEN = {"uuid": "aaaa", "mig_aware": True, "count": 1, "visible": "MIG-bbbb"}


def test_an_instance_may_answer_with_its_cards_uuid_only_on_an_old_driver():
    assert "cannot say which one" in judge_identity(INSTANCE, SEEN | {"mig_aware": False}, 1)
    with pytest.raises(CheckFailed, match="was leased MIG-bbbb"):
        judge_identity(INSTANCE, SEEN, 1)
    with pytest.raises(CheckSkipped, match="no cuDeviceGetUuid"):
        judge_identity(INSTANCE, SEEN | {"uuid": None}, 1)


def test_a_job_that_sees_more_cards_than_it_was_leased_fails():
    with pytest.raises(CheckFailed, match="CUDA shows 2"):
        judge_identity(INSTANCE, SEEN | {"uuid": "bbbb", "count": 2}, 1)


def test_a_job_that_starts_afresh_has_not_resumed():
    with pytest.raises(CheckFailed, match="resumed from step 0"):
        judge_resume({"steps": 2, "digest": "x"}, {"steps": 0, "digest": "x"})


@pytest.mark.parametrize(
    ("model", "free_gib", "plan"),
    [("T4", 8, (0.749, 0.25)), ("T4", 13, (0.814, 0.185)), ("T4", 15, None), ("A30", 15, (0.749, 0.25))],
)
def test_a_filler_never_fits_on_a_card_that_is_in_use(model, free_gib, plan):
    card = {"memory_bytes": 16 * GIB, "mig_mode": False, "for_guests": False, "problem": None}
    free = card | {"uuid": "free", "model": "T4", "free_bytes": 16 * GIB}
    used = card | {"uuid": "used", "model": model, "free_bytes": free_gib * GIB}

    assert plan_share({"gpus": [used, free]}, free, ["free"], 4 * GIB, 2 * GIB) == plan
