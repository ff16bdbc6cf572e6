import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import OPTIONS, build_spec, parse_gpu, update_spec
from hirsel.model.jobs.spec import GpuRequest, JobSpec, ResourceRequest
from hirsel.model.units import GIB


def spec_of(**options):
    return build_spec(options, "train.py")


def test_by_default_a_job_is_one_rank_with_one_cpu_and_no_limit():
    spec = spec_of(gpu=None)

    assert spec.needs == ResourceRequest(gpu=None, millicpus=1000, memory_bytes=0, ranks=1)
    assert (spec.name, spec.time_limit, spec.grace, spec.retries) == ("train.py", None, 60, None)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, GpuRequest(cards=2)),
        ("1.0", GpuRequest()),
        ("GPU", GpuRequest()),
        (0.5, GpuRequest(millionths=500_000)),
        (".29", GpuRequest(millionths=290_000)),
        ("10 GiB", GpuRequest(memory_bytes=10 * GIB)),
        ("0", None),
    ],
)
def test_gpu_requests(value, expected):
    assert parse_gpu(value) == expected


@pytest.mark.parametrize(
    ("options", "policy"),
    [
        ({}, "cpu-only"),
        ({"gpu": 1}, "cuda-required"),
        ({"gpu_model": "a100"}, "cuda-required"),
        ({"device_policy": "CUDA_REQUIRED"}, "cuda-required"),
        ({"device_policy": "CUDA_PREFFERED"}, "cuda-preferred"),
        ({"device_policy": "cuda-preferred", "gpu": 0}, "cpu-only"),
        ({"device_policy": "Cpu-Only", "gpu": 2, "gpu_model": "a100"}, "cpu-only"),
    ],
)
def test_device_policies(options, policy):
    assert spec_of(**options).needs.device_policy == policy


def test_lists_may_be_repeated_or_have_commas():
    spec = spec_of(on=["a, b", "a", "room=1"], after=[3, "4,3"], after_any="5")

    assert (spec.needs.on, spec.after, spec.after_any) == (("a", "b", "room=1"), (3, 4), (5,))


def test_nodes_alone_means_one_rank_on_each():
    assert spec_of(nodes=3).needs.ranks == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 1}, "unknown option 'gpus'; did you mean gpu?"),
        ({"Priorty": 1}, "did you mean priority?"),
        ({"zzz": 1}, "; choose from gpu, gpu_model,"),
        ({"gpu": 1.5}, "--gpu '1.5' is neither a number of whole cards nor a fraction"),
        ({"gpu": "10GGB"}, "did you mean 10GB?"),
        ({"gpu": 0.5, "isolated": True}, "--isolated cannot be met by a fraction"),
        ({"gpu": "1KB"}, "the least is 1MB"),
        ({"gpu": 0, "device_policy": "cuda-required"}, "--gpu 0 asks for no GPU"),
        ({"device_policy": "cuda-prefered"}, "did you mean cuda-preferred?"),
        ({"time": "0s"}, "for no limit, write --time none"),
        ({"ranks": 0}, "-n '0' is not a whole number from 1 to 10,000"),
        ({"ranks": 2, "nodes": 3}, "-n 2 cannot fill --nodes 3"),
        ({"ranks": 2, "each_node": True}, "takes neither -n nor --nodes"),
        ({"each_node": "false"}, "each_node must be true or false"),
        ({"gpu": 1, "share_cards": True}, "--share-cards needs a share of a card"),
        ({"after": "12.7"}, "a job can only wait for all of job 12"),
        ({"after": "train"}, "'train' is not a job id"),
        ({"on": "a,,b"}, "--on '' must be text"),
        ({"on": ["a"] * (limits.MAX_LIST_LENGTH + 1)}, "the limit is 10,000"),
        ({"name": "x" * (limits.MAX_NAME_LENGTH + 1)}, "1 to 256 characters"),
        ({"ranks": "4:2"}, "runs backwards"),
        ({"ranks": "1:2:3"}, "nor a range such as 2:4"),
        ({"stall_after": "0s"}, "less than a second"),
        ({"retries": limits.MAX_RETRIES + 1}, "from 0 to 1,000"),
        ({"priority": -limits.MAX_PRIORITY - 1}, "from -1,000,000,000 to 1,000,000,000"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(BadRequest) as refusal:
        spec_of(**options)

    assert message in str(refusal.value)


def test_an_update_changes_only_what_it_names():
    options = {"gpu": "10GB", "device_policy": "cuda-preferred", "ranks": 2, "array": "0-9%2", "time": "1h"}

    updated = update_spec(spec_of(**options), {"gpu": "20GB", "time": "none", "priority": None})

    assert updated == spec_of(**options | {"gpu": "20GB", "time": "none"})


@pytest.mark.parametrize(("options", "message"), [({}, "nothing to update"), ({"ranks": 2}, "'ranks'")])
def test_a_wrong_update_is_refused(options, message):
    with pytest.raises(BadRequest, match=message):
        update_spec(spec_of(), options)


words = st.text("0123456789.-:%,= gGbhm\n\x1b\udcff\N{SUPERSCRIPT TWO}", max_size=8)
values = st.one_of(words, st.integers(), st.floats(), st.booleans(), st.lists(words, max_size=2))


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.sampled_from(OPTIONS), values)
def test_any_value_is_either_stored_faithfully_or_refused_in_plain_text(name, value):
    try:
        spec = spec_of(**{name: value})
    except BadRequest as refusal:
        assert str(refusal).isprintable()
    else:
        assert msgpack.decode(msgpack.encode(spec), type=JobSpec) == spec
