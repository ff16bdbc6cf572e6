"""These tests cover the self-test's decisions for cases that the stand-in drivers do not produce."""

import pytest

from hirsel.model.units import GIB, MIB
from hirsel.selftest.placement import plan_share, share_request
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


FREE = {"uuid": "free", "model": "A30", "mig_mode": False, "foreign_bytes": 0}
FREE |= {"memory_bytes": 16 * GIB, "free_bytes": 16 * GIB}


@pytest.mark.parametrize(
    ("model", "free_gib", "plan"),
    [
        ("A30", 8, (12 * GIB, 4 * GIB)),
        ("A30", 13, (13 * GIB + MIB, 3 * GIB - MIB)),
        ("A30", 15, None),
        ("T4", 15, (12 * GIB, 4 * GIB)),
    ],
)
def test_a_filler_never_fits_on_a_card_that_is_in_use(model, free_gib, plan):
    used = FREE | {"uuid": "used", "model": model, "free_bytes": free_gib * GIB}

    assert plan_share({"gpus": [used, FREE]}, FREE, ["free"], 4 * GIB, 2 * GIB) == plan


@pytest.mark.parametrize(("mig_mode", "gpu"), [(False, "4096MiB"), (True, "0.250000")])
def test_a_share_is_never_asked_for_in_a_way_that_a_mig_instance_could_meet(mig_mode, gpu):
    node = {"gpus": [FREE, FREE | {"uuid": "other", "mig_mode": mig_mode}]}

    assert share_request(node, FREE, 4 * GIB) == {"gpu": gpu, "gpu_model": "A30"}
