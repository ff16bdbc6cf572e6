"""What a state can hold comes back exactly, and what it cannot is refused by its key."""

import gc
import math
import random
import re
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from checkpoint.folders import generations
from checkpoint.threads import resume, save
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hirsel.checkpoint import Checkpointer, Mismatch, PerRank, Sharded, Unstorable, load
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.storage.memory import Buffer, copy_all
from hirsel.model.errors import BadRequest

Point = namedtuple("Point", "x y")
RECORD = np.dtype([("a", "u1"), ("b", "<f8", (2,)), ("c", [("d", "S3")])], align=True)
TYPES = [
    *[
        "?",
        "i1",
        "u1",
        "i2",
        "u2",
        "i4",
        "u4",
        "i8",
        "u8",
        "f2",
        "f4",
        "f8",
        "g",
        "c8",
        "c16",
        ">i4",
        ">f8",
        "M8[ns]",
        "m8[D]",
        "S3",
        "U2",
        "V5",
    ],
    RECORD,
]
LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1],
    "scalar": lambda a: a[1, 1, ...],
    "empty": lambda a: a[:0],
}


class Box:
    def __init__(self, **contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, state):
        self.contents = state


def noise(dtype, seed):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).integers(
        0, 2 if dtype.kind == "b" else 256, 42 * dtype.itemsize, np.uint8
    )
    if dtype.kind == "U" or dtype.names or dtype == "g":  # not every pattern of bits is a value
        return (np.arange(42) * seed % 97).astype(dtype).reshape(6, 7)
    return data.view(dtype).reshape(6, 7)


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and (a.tobytes() == b.tobytes() or np.array_equal(a, b))


def test_arrays_of_every_type_and_layout_are_filled_in_place(path):
    def arrays(seed):
        return {
            f"{name} {dtype}": cut(noise(dtype, seed)) for dtype in TYPES for name, cut in LAYOUTS.items()
        }

    save(saved := arrays(1), path)
    held = dict(state := arrays(2))
    fresh = dict.fromkeys(saved)
    resume(state, path)
    resume(fresh, path)

    for key, array in saved.items():
        assert state[key] is held[key] and same(held[key], array), key
        assert same(fresh[key], array) and fresh[key].flags.writeable, key


def test_the_safetensors_library_reads_a_shard(path):
    state = {
        "t": noise("i4", 1).T,
        "s": noise("f8", 1)[::2],
        "odd": np.ones(3, "u1"),
        "own": PerRank(np.arange(3)),
    }
    save(state, path)

    read = safetensors.numpy.load_file(generations(path)[0] / "rank-00000.safetensors")

    assert all(same(read[key], state[key]) for key in ("t", "s", "odd"))
    assert same(read["own"], np.arange(3))


def test_plain_values_keep_their_types(path):
    values = [
        *(
            None,
            True,
            1,
            1.0,
            -0.0,
            2**200,
            -(2**63),
            1e300,
            math.inf,
            math.nan,
            1 - 2j,
            "é\udcff\0",
            b"\xff",
        ),
        *(bytearray(b"a"), (1, [2, (3,)]), {1: "a", "1": "b", (1, 2): None, None: {}}, {"array": "x"}, {3}),
        *(
            frozenset({"a"}),
            range(1, 9, 2),
            deque([1], 4),
            OrderedDict(b=1, a=2),
            Counter({3: 2}),
            Point(1, 2),
        ),
        *(
            defaultdict(list, a=[1]),
            np.float64(0.1),
            np.float16(3),
            np.int8(-1),
            np.bool_(True),
            np.str_("ab"),
        ),
        np.datetime64("2020-01-01"),
    ]
    save({"values": values}, path)
    resume(state := {"values": {"other": "keys"}}, path)

    assert repr(state["values"]) == repr(values)


_leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
_plain = st.recursive(
    _leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_leaves, inner),
    max_leaves=15,
)


@given(_plain)
@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
def test_any_plain_value_survives_json(value):
    text = msgspec.json.encode(tree.PLAIN.encode(value, "value"))
    assert repr(tree.decode(msgspec.json.decode(text))) == repr(value)


def test_a_list_that_the_program_holds_is_the_one_restored(path):
    save({"losses": [1.5], "log": PerRank(["a"]), "best": 0.5, "x": [1], "y": [2]}, path)
    losses, log, both = [], [], []

    resume(state := {"losses": losses, "log": PerRank(log), "x": both, "y": both}, path)

    assert (losses, log, state["best"], state["x"], state["y"]) == ([1.5], ["a"], 0.5, [1], [2])
    assert state["losses"] is losses


def test_ties_are_stored_once_and_kept(path):
    array = np.arange(100_000.0)
    save({"a": array, "b": [array], "u": np.ones(2), "previous": np.zeros(2)}, path)
    start = np.full(2, 7.0)

    resume(state := {"a": None, "b": None, "u": start, "previous": start}, path)

    assert state["a"] is state["b"][0] and same(state["a"], array)
    assert (generations(path)[0] / "rank-00000.safetensors").stat().st_size < 1.1 * array.nbytes
    assert (state["u"].tolist(), state["previous"].tolist()) == ([1, 1], [0, 0])


def test_keys_that_look_alike_stay_apart(path):
    def state(*numbers):
        a, b, c, d, e, f = (np.full(2, number) for number in numbers)
        return {"a.b": a, "a": {"b": b}, 1: c, "1": d, "__rank__": e, "../\udcff": f}

    save(state(1, 2, 3, 4, 5, 6), path)
    resume(restored := state(0, 0, 0, 0, 0, 0), path)

    assert repr(restored) == repr(state(1, 2, 3, 4, 5, 6))


def test_masked_read_only_and_empty_arrays(path):
    masked = np.ma.masked_array([1.0, 2.0], [True, False], fill_value=9)
    save({"masked": masked, "frozen": (np.broadcast_to(3, (2, 2)), 1), "grown": np.ones((5, 2))}, path)
    target = np.ma.zeros(2)

    resume(
        state := {"masked": target, "frozen": (np.broadcast_to(0, (2, 2)), 0), "grown": np.ones((0, 2))}, path
    )

    assert repr(target) == repr(masked)
    assert (state["frozen"][0].tolist(), state["frozen"][1]) == ([[3, 3], [3, 3]], 1)
    assert state["grown"].shape == (5, 2)


def test_an_object_gets_what_was_saved_and_not_only_what_it_has_now(path):
    save(
        {"box": Box(count=3, made_later=np.arange(4), inner=Box(x=1), part=Sharded(np.ones(2), (2,), (0,)))},
        path,
    )
    box = Box(count=0, inner=(inner := Box()), part=Sharded(np.zeros(2), (2,), (0,)))

    resume({"box": box}, path)

    assert (box.contents["count"], box.contents["made_later"].tolist()) == (3, [0, 1, 2, 3])
    assert box.contents["inner"] is inner and inner.contents == {"x": 1}
    assert box.contents["part"].value.tolist() == [1, 1]


def test_every_kind_of_generator_continues(path):
    def generators(seed):
        kinds = (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
        made = [np.random.Generator(kind(seed)) for kind in kinds]
        return {"own": [*made, np.random.RandomState(seed), random.Random(seed)]}

    def draws(state):
        return [each.random() for each in (*state["own"], random, np.random)] + [np.random.normal()]

    np.random.normal()  # leaves half of a pair in the state
    draws(state := generators(1))
    save(state, path)
    expected = draws(state)
    resume(state := generators(2), path)

    assert draws(state) == expected


def test_the_state_may_change_as_soon_as_save_returns(path):
    state = {"array": np.ones(2**20), "list": [1]}
    with Checkpointer(state, path) as checkpoints:
        checkpoints.save(1)
        state["array"][:], state["list"][0] = 2, 2

    resume(state, path)
    assert (state["array"] == 1).all() and state["list"] == [1]


def test_a_state_may_grow_and_shrink_between_saves(path):
    state = {}
    with Checkpointer(state, path) as checkpoints:
        for step, size in enumerate([10, 3_000_000, 5, 70_000]):
            state |= {"a": np.arange(size), "own": PerRank(np.arange(size // 2)), "text": PerRank("x" * size)}
            checkpoints.save(step)
            checkpoints.wait()
            load(read := {"a": None, "own": PerRank(None), "text": PerRank(None)}, path)
            assert same(read["a"], state["a"]) and same(read["own"].value, state["own"].value)
            assert read["text"].value == state["text"].value


def _cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"x": [1, open]}, "'bad.x.1', which is of type builtin_function"),
        (Box(lock=object()), "'bad.lock', which is of type object"),
        (np.array([None]), "'bad': arrays of type object hold Python objects"),
        (_cycle(), "it holds itself, or nests over 64 deep"),
        (PerRank([PerRank(1)]), "'bad.0': it is a PerRank within a PerRank"),
        (Sharded(np.ones(2), (3,), (0,)), "'bad': the ranks' shards cover only 2 of the 3 elements"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_key(path, value, words):
    state = {"good": np.ones(2), "bad": value}
    with Checkpointer(state, path) as checkpoints:
        with pytest.raises(Unstorable, match=re.escape(words)):
            checkpoints.save(1)
        assert generations(path) == []
        del state["bad"]
        checkpoints.save(2)
        assert checkpoints.wait()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"z": np.zeros(4)}, "'z' has the shape (4,), but was saved with (3,)"),
        ({"z": np.zeros(3, "f4")}, "'z' has the type float32, but was saved as float64"),
        ({"z": PerRank(1)}, "'z' is of type PerRank, but was saved as an array"),
        ({"new": 1}, "'new' is not in the checkpoint"),
        ({"in": {"q": np.zeros(1)}}, "'in.q' is not in the checkpoint; 'in.p' is in the checkpoint, but not"),
        ({"list": [np.zeros(1)] * 2}, "'list' has 2 items, but was saved with 1"),
        ({"box": None}, "'box' is of type NoneType, but was saved as a state_dict()"),
        ({"box": Box(w=np.zeros(9))}, "'box.w' has the shape (9,)"),
        ({"box": Box(v=np.zeros(1))}, "'box.v' is not in the checkpoint"),
    ],
)
def test_a_changed_state_is_named_and_is_no_reason_to_fall_back(path, change, words):
    def state(number):
        arrays = {"a": np.full(3, number), "z": np.full(3, float(number)), "in": {"p": np.ones(1)}}
        return {"n": number, **arrays, "list": [np.ones(1)], "box": Box(w=np.ones(1))}

    save(state(1) | change, path, 1)  # an older checkpoint that would fit
    save(state(2), path, 2)

    with pytest.raises(Mismatch, match=re.escape(words)):
        resume(live := state(0) | change, path)
    assert live["n"] == 0 and not live["a"].any()


def test_an_object_that_refuses_its_state_leaves_nothing_half_loaded(path):
    class Fussy(Box):
        def load_state_dict(self, state):
            self.contents["w"][:] = state["w"]
            if state["w"].any():
                raise KeyError("no")

    save({"array": np.ones(2), "n": 1, "first": Box(x=1), "fussy": Box(w=np.ones(2))}, path)
    state = {"array": np.zeros(2), "n": 0, "first": Box(x=0), "fussy": Fussy(w=np.zeros(2))}
    random.random()
    generator = random.getstate()

    with pytest.raises(Mismatch, match="'fussy' could not be restored: KeyError"):
        resume(state, path)

    assert (state["n"], state["first"].contents, random.getstate()) == (0, {"x": 0}, generator)
    assert not state["array"].any() and not state["fussy"].contents["w"].any()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: Checkpointer({}), "pass path=, or set HIRSEL_CHECKPOINT_DIR"),
        (lambda path: Checkpointer({}, "s3://bucket"), "is a URL"),
        (lambda path: Checkpointer([], path), "the state is a dict"),
        (lambda path: Checkpointer({}, path, every=0), "every is a duration"),
        (lambda path: Checkpointer({}, path, every=2.5), "every is a duration"),
        (lambda path: Checkpointer({}, path, every="5"), "did you mean 5s, 5m or 5h?"),
        (lambda path: Checkpointer({}, path, keep=0), "keep '0' is not a whole number from 1"),
        (lambda path: Checkpointer({}, path, comm="world"), "comm is an mpi4py communicator"),
        (lambda path: Checkpointer({}, path).save(-1), "step '-1' is not a whole number from 0"),
        (lambda path: Checkpointer({}, path).steps(1e5), "the number of steps '100000.0'"),
        (lambda path: Sharded(np.ones(3), (4,), (2,)), "shape (3,) at offset (2,) does not lie in (4,)"),
        (lambda path: Sharded([1], (1,), (0,)), "takes an array or a tensor, not list"),
        (lambda path: PerRank(1, resize="mean"), "'first', 'reset' or a function"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(path, call, words):
    with pytest.raises(BadRequest, match=re.escape(words)):
        call(path)


def test_ranks_that_are_not_connected_are_told_so(path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(BadRequest, match="WORLD_SIZE is 4, but the ranks are not connected"):
        Checkpointer({}, path)


@pytest.mark.parametrize("threads_can_start", [True, False])
def test_large_copies_are_whole_with_or_without_other_threads(threads_can_start, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    if not threads_can_start:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    sources = [np.arange(size, dtype=np.int32) for size in (3, 2**20, 2**24 + 5)]
    targets = [np.full(len(each) + 1, -1, np.int32) for each in sources]
    pairs = list(zip(targets, sources, strict=True))

    copy_all([(to.ctypes.data, source.ctypes.data, source.nbytes) for to, source in pairs], pairs)

    assert all(np.array_equal(to[:-1], source) and to[-1] == -1 for to, source in pairs)


def test_it_imports_no_heavy_library_and_finishes_its_save_at_exit(path):
    program = (
        "import sys, numpy, hirsel.checkpoint as c\n"
        "checkpoints = c.Checkpointer({'a': numpy.ones(2**22)}, sys.argv[1])\n"
        "checkpoints.save(7)\n"
        "assert not {'torch', 'mpi4py', 'dask', 'distributed'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)

    assert resume(state := {"a": None}, path).step == 7 and state["a"].all()


def test_what_a_resume_has_read_is_freed_without_a_collection(tmp_path):
    save({"weights": np.ones(2**20)}, tmp_path)
    gc.collect()
    gc.disable()
    try:
        resume(state := {"weights": np.zeros(2**20)}, tmp_path)
        kept = [each for each in gc.get_objects() if type(each) is Buffer and each.size >= 2**23]
    finally:
        gc.enable()

    assert state["weights"].all() and not kept
