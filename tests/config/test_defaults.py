import pytest

from hirsel.config.defaults import with_defaults
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import build_spec


def test_with_no_config_options_are_left_alone():
    assert with_defaults({"gpu": "1"}) == {"gpu": "1"}


@pytest.mark.parametrize(
    ("defaults", "typed", "meant"),
    [
        ('gpu = "10GB"\ntime = 01:30:00', {"gpu": "2"}, {"gpu": 2, "time": "90m"}),
        ('gpu = "10GB"', {"gpu": "0"}, {}),
        ('gpu = "10GB"', {"device_policy": "cpu-only"}, {}),
        ("gpu = 0", {"device_policy": "cuda-required"}, {"gpu": 1}),
        ("gpu = 0", {"gpu_model": ["a100"]}, {"gpu": 1, "gpu_model": "a100"}),
        ('device-policy = "cpu-only"', {"gpu": "1"}, {"gpu": 1}),
        ('device-policy = "cuda-required"', {"gpu": "0"}, {}),
        ('device-policy = "cuda-preferred"', {"gpu": "2"}, {"gpu": 2, "device_policy": "cuda-preferred"}),
        ('gpu-model = "a100"', {}, {}),
        ('gpu-model = "a100"', {"gpu": "2"}, {"gpu": 2, "gpu_model": "a100"}),
        ("nodes = 4", {"ranks": "2"}, {"ranks": 2}),
        ("ranks = 4", {"each_node": True}, {"each_node": True}),
        ("share-cards = true", {"gpu": "1"}, {"gpu": 1}),
        ("share-cards = true", {"gpu": "0.5"}, {"gpu": 0.5, "share_cards": True}),
        ("max-parallel = 2", {"array": "0-9"}, {"array": "0-9%2"}),
        ("max-parallel = 2", {"array": "0-9%8"}, {"array": "0-9%8"}),
    ],
)
def test_a_default_fills_in_but_never_contradicts_what_was_typed(config, defaults, typed, meant):
    config.write_text(f"[job]\n{defaults}\n")

    assert build_spec(with_defaults(typed), "job") == build_spec(meant, "job")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("retrys = 1", "did you mean retries?"),
        ("time = 30", "'30' has no unit"),
        ("mem = 8", "'8' has no unit"),
        ('array = "0-9"', "array belongs to one job"),
        ('no-requeue = "yes"', "must be true or false"),
    ],
)
def test_a_wrong_default_is_blamed_on_the_file(config, line, message):
    config.write_text(f"[job]\n{line}\n")

    with pytest.raises(BadRequest) as refusal:
        with_defaults({})

    assert str(refusal.value).startswith(f"{config}: [job] ")
    assert message in str(refusal.value)
