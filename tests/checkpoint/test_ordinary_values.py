"""The values that programs ordinarily keep come back with their types, and no file's code is run."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import importlib.util
import json
import os
import pathlib
import shelve
import subprocess
import sys
import time
import types
import uuid
import weakref
import zoneinfo
from collections import defaultdict, deque

import numpy as np
import pytest
from checkpoint.launching import need_torch
from checkpoint.threads import resume, save

from hirsel.checkpoint import Mismatch, Unstorable, load
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.loading.classes import Classes
from hirsel.checkpoint.state import configs

Phase = enum.Enum("Phase", "WARM MAIN")
Level = enum.IntEnum("Level", "LOW HIGH")
Word = enum.StrEnum("Word", "A B")
Rights = enum.Flag("Rights", "READ WRITE RUN")
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Tally:
    seen: object
    made = 0

    def __post_init__(self):
        Tally.made += 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Keyed(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def subclass(base):
    return type(f"My{base.__name__}", (base,), {})


BASES = (list, tuple, set, frozenset, deque, collections.UserList)
SUBCLASSES = [subclass(base) for base in BASES]
Text, Number, Ordered = subclass(str), subclass(float), subclass(collections.OrderedDict)


def values(n):
    return [
        *(pathlib.Path(f"out/{n}\udcff"), pathlib.PureWindowsPath(f"c:/{n}")),
        *(Phase(n), Level(n), list(Word)[n - 1], Rights(n + 1), {Phase(n): {Level(n)}, pathlib.Path("a"): n}),
        *(dt.date(2020, 1, n), dt.time(n, fold=1), dt.timedelta(-n, 3, 4), dt.datetime(2020, 1, n)),
        dt.datetime(2020, 1, n, tzinfo=dt.UTC),
        dt.datetime(2020, 1, n, tzinfo=dt.timezone(dt.timedelta(hours=n), "here")),
        dt.datetime(2020, 10, 25, 2, n, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
        *(decimal.Decimal(n) / 3, fractions.Fraction(n, 7), uuid.UUID(int=n), slice(n), np.dtype(f"i{n}")),
        *(Tally([Tally(n)] * n), Frozen(Phase(n)), argparse.Namespace(rate=n), types.SimpleNamespace(n=n)),
        *(Keyed(rate=n), Mirrored(rate=n), Ordered(b=n, a=0), Text(n), Number(n), time.gmtime(n)),
        *(kind(range(n)) for kind in SUBCLASSES),
        *(collections.UserDict(a=n), collections.ChainMap({"a": n}, {}), [(Pair(n, Phase(n)),)]),
        *(defaultdict(deque, a=deque([n])), defaultdict(None, a=n), defaultdict(Keyed, a=Keyed(n=n))),
    ]


@pytest.mark.parametrize("fresh", [lambda: values(1), lambda: None], ids=["over others", "over nothing"])
def test_each_comes_back_with_its_type(path, fresh, caplog):
    save({"values": (saved := values(2))}, path)
    state = {"values": fresh()}
    made = Tally.made

    resume(state, path)

    assert [(type(each), repr(each)) for each in state["values"]] == [(type(e), repr(e)) for e in saved]
    assert state["values"] == saved and Tally.made == made and not caplog.text
    assert next(each for each in state["values"] if type(each) is Mirrored).rate == 2


def test_what_the_program_holds_is_restored_in_place_at_any_depth(path):
    def made(n):
        args, array, losses = argparse.Namespace(rate=n), np.full(2, n), [0.5] * n
        return {"all": [args, Frozen(array)], "again": args, "log": {"losses": losses}}, args, array, losses

    save(made(2)[0], path)
    state, args, array, losses = made(1)
    resume(state, path)

    assert (args.rate, array.tolist(), losses) == (2, [2, 2], [0.5, 0.5])
    assert state["all"][0] is state["again"] is args and state["all"][1].value is array


def test_a_class_defined_anew_is_the_one_used(path):
    def made(n):
        kind = enum.Enum("Local", "A B")
        return {"value": dataclasses.make_dataclass("Record", ["kind"])(kind(n))}, kind

    save(made(2)[0], path)
    (state, kind), _ = made(1), made(1)
    resume(state, path)

    assert state["value"].kind is kind.B


def test_functions_come_from_the_program_or_are_named(path, caplog):
    def made():
        return {"counts": defaultdict(lambda: defaultdict(lambda: 7)), "args": argparse.Namespace(run=print)}

    (saved := made())["counts"]["a"]["b"] += 1
    save(saved, path)
    resume(state := made(), path)
    assert (state["counts"]["a"]["b"], state["counts"]["a"]["new"], state["args"].run) == (8, 7, print)
    assert not caplog.text

    load(state := {"args": None}, path)
    assert state["args"].run is None and "'args.run' was the function or class 'print'" in caplog.text


@pytest.mark.parametrize(
    "node",
    [
        ["instance", "subprocess", "Popen", "", None, {"dict": {}}],
        ["instance", "this", "Unimported", "", None, {"dict": {}}],
        ["enum", "builtins", "object", "x", 1],
    ],
)
def test_a_file_cannot_name_any_other_class(node):
    found = tree.decode({"composite": node}, Classes({}))

    assert isinstance(getattr(found, "kind", found), tree.Unknown)


def test_a_class_or_member_that_is_gone_is_named(path):
    save({"phase": {enum.Enum("Gone", "OLD").OLD: 1}, "n": 1}, path)

    with pytest.raises(Mismatch, match=r"'phase' was saved with '.*Gone\.OLD', which this program has not"):
        resume(state := {"phase": {enum.Enum("Gone", "NEW").NEW: 0}, "n": 0}, path)
    assert state["n"] == 0
    load(state := {"n": 0}, path)
    assert state["n"] == 1


def test_an_attribute_that_cannot_be_stored_is_named(path):
    with pytest.raises(Unstorable, match=r"'tally\.seen', which is of type object"):
        save({"tally": Tally(object())}, path)


def test_containers_of_arrays_may_have_grown(path):
    save({"list": [np.ones(1), np.ones(2)], "dict": {"a": np.ones(1), "b": np.ones(3)}}, path)
    first = np.zeros(1)

    resume(state := {"list": [first], "dict": {"a": np.zeros(1)}}, path)

    assert state["list"][0] is first and [each.sum() for each in state["list"]] == [1, 2]
    assert state["dict"]["b"].tolist() == [1, 1, 1]


def test_a_config_keeps_its_interpolations_and_calls_no_resolver(path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf

    def made(n):
        items = {"twice": "${rate}", "rate": n, "in": {"sizes": [0] * n}, "later": "???", "bad": "${nowhere}"}
        config = OmegaConf.create(items | {"text": r"\${oc.env:HOME}" * (n - 1)})
        OmegaConf.set_readonly(config, True)
        OmegaConf.set_struct(config, True)
        return config

    save({"config": made(2)}, path)
    resume({"config": (config := made(1))}, path)
    load(fresh := {"config": None}, path)

    assert OmegaConf.to_container(config) == OmegaConf.to_container(made(2))
    assert OmegaConf.is_readonly(config)
    assert (fresh["config"].twice, fresh["config"].text) == (2, "${oc.env:HOME}")


def test_a_configs_values_may_be_in_an_optimizer(path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf
    need_torch()
    import torch

    def made(beta):
        config = OmegaConf.create({"beta": beta, "betas": ["${beta}", 0.9], "tags": {"a": [1]}})
        group = {"params": [torch.nn.Parameter(torch.ones(1))], "betas": config.betas, "tags": config.tags}
        return torch.optim.Adam([group])

    save({"optimizer": made(0.5)}, path)
    resume({"optimizer": (optimizer := made(0.1))}, path)

    assert optimizer.param_groups[0]["betas"] == [0.5, 0.9] and optimizer.param_groups[0]["tags"].a == [1]


def test_jax_with_optax_resumes_exactly(path):
    if not importlib.util.find_spec("optax"):
        pytest.skip("Optax is not installed")
    program = pathlib.Path(__file__).parent / "programs" / "jax_training.py"

    # JAX's threads would make it unsafe for any later test in this process to fork.
    ran = subprocess.run([sys.executable, program, path], capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr
    assert "none of the state's JAX arrays, 'rebound'" in ran.stderr and "'updated'" not in ran.stderr
    unbroken, resumed, from_nothing, refusal = json.loads(ran.stdout)
    assert unbroken == resumed == from_nothing and "weak_type=True" in resumed
    assert "'weak' could not be restored: it has the shape (3,), but was saved with (2,)" in refusal


@pytest.mark.parametrize("kind", [shelve.Shelf, type(os.environ), weakref.WeakValueDictionary])
def test_a_container_that_stands_for_something_else_is_never_built(kind):
    """A shelf would unpickle what the file gave it, and `os.environ` would put secrets into the file."""
    assert Classes({}).named(kind.__module__, kind.__qualname__) is None


def test_a_saved_config_holds_no_dataclass_whose_text_would_be_resolved():
    pytest.importorskip("omegaconf")
    with pytest.raises(ValueError, match="cannot hold a Inner"):
        configs.built({"inner": dataclasses.make_dataclass("Inner", [("text", str)])("${oc.env:HOME}")})
