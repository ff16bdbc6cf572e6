"""What PyTorch's objects hold outside `state_dict()` is restored, or a warning names it."""

import itertools
import random
import re
from collections import deque

import numpy as np
import pytest
from checkpoint.launching import finished, need_torch
from checkpoint.threads import on_ranks, resume, save

from hirsel.checkpoint import Checkpointer, Mismatch, Sampler, Sharded, Unstorable, load
from hirsel.checkpoint.state import wrappers

need_torch()
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper  # noqa: E402


class Run:
    """A small training run. A subclass changes what it builds, or what it does at each step."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.build()
        self.optimizer = self.optimize()
        self.state = {"optimizer": self.optimizer, "model": self.model}

    def build(self):
        return nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2), nn.BatchNorm1d(3), nn.Linear(3, 3))

    def optimize(self):
        return torch.optim.Adam(self.model.parameters(), 0.05)

    def change(self, step):
        pass

    def loss(self):
        return self.model(torch.randn(4, 3)).square().mean()

    def step(self, step):
        self.change(step)
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def train(self, path, steps):
        with Checkpointer(self.state, path, every=None, comm=False) as checkpoints:
            for step in checkpoints.steps(steps):
                self.step(step)
        return {key: value.tolist() for key, value in self.model.state_dict().items()}


class Accumulates(Run):
    def step(self, step):
        self.loss().backward()
        if step % 4 == 3:
            self.optimizer.step()
            self.optimizer.zero_grad()


class AccumulatesInBareParameters(Accumulates):
    def __init__(self):
        super().__init__()
        self.state["model"] = self.model.state_dict(keep_vars=True).copy()


class AccumulatesSparsely(Accumulates):
    def build(self):
        return nn.Embedding(9, 2, sparse=True)

    def optimize(self):
        return torch.optim.SparseAdam(self.model.parameters())

    def loss(self):
        return self.model(torch.randint(9, (4,))).square().sum()


class Scales(Run):
    def __init__(self):
        super().__init__()
        self.state["scaler"] = self.scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def step(self, step):
        self.scaler.scale(self.loss()).backward()
        if step % 2:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


class FreezesAndAnneals(Run):
    def change(self, step):
        if step == 1:
            self.model[0].requires_grad_(False)
            self.model[2].eval()
            self.model[1].p = 0.5


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.calls, self.carried, self.recent, self.unset = 0, None, [], 1.0
        self.noise, self.teacher = torch.Generator().manual_seed(1), [nn.BatchNorm1d(3)]
        self.register_buffer("mean", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.calls += 1
        x = self.teacher[0](x).detach() + self.teacher[0].running_mean + vars(self).pop("unset", 0)
        y = super().forward(x + torch.randn(3, generator=self.noise) + self.mean) * self.calls
        y = y + sum(self.recent) + (0 if self.carried is None else self.carried) + getattr(self, "late", 0)
        self.carried, self.weight.uses = y.detach().tanh(), getattr(self.weight, "uses", 0) + 1
        self.recent.append(y.detach().mean().tanh())
        self.mean += x.mean(0)
        if self.calls == 2:
            self.register_buffer("late", torch.rand(3), persistent=False)
        return y / self.weight.uses


class KeepsAttributes(Run):
    def build(self):
        return Remembering()


class Counting(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            seen = self.state[parameter].setdefault("seen", deque(maxlen=2))
            seen.append(parameter.grad.clone())
            parameter.data -= sum(seen) * 0.1 / self.count


class HasAnOptimizerOfItsOwn(Run):
    def optimize(self):
        return Counting(self.model.parameters())


class Wrapping(torch.optim.Optimizer):
    """As sharpness-aware minimisation and Lookahead do, it shares its groups with an inner optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()


class WrapsItsOptimizer(Run):
    def optimize(self):
        return Wrapping(self.model.parameters())


class LeavesOutAParameter(Run):
    def optimize(self):
        self.temperature = torch.ones(1, requires_grad=True)
        return torch.optim.Adam([*self.model.parameters(), self.temperature], 0.05)

    def loss(self):
        return (super().loss() * self.temperature - 3).square().sum()


class HoldsOnlyTheScheduler(Run):
    def __init__(self):
        super().__init__()
        self.state = {"model": self.model, "rate": torch.optim.lr_scheduler.StepLR(self.optimizer, 2)}

    def step(self, step):
        super().step(step)
        self.state["rate"].step()


class AddsAGroup(Run):
    def optimize(self):
        return torch.optim.Adam(self.model[3].named_parameters(), 0.05)

    def change(self, step):
        self.model.zero_grad()
        if step == 1:
            self.optimizer.add_param_group({"params": self.model[0].named_parameters(), "lr": 0.2})


class AddsLayers(Run):
    def build(self):
        return nn.Sequential(nn.TransformerEncoderLayer(3, 1, 4), nn.Linear(3, 3))

    def change(self, step):
        if step == 1:
            new = nn.Sequential(nn.Linear(3, 3, bias=False), nn.TransformerEncoderLayer(3, 3, 5))
            self.model.append(new)
            self.optimizer.add_param_group({"params": new.parameters()})


class ReplacesItsHead(Run):
    def change(self, step):
        if step == 1:
            self.model[3] = nn.Linear(3, 5)
            self.model[0].register_buffer("count", torch.arange(4))
            self.optimizer.param_groups[0]["params"][-2:] = self.model[3].parameters()
            self.optimizer.state.clear()


class IsLazy(Run):
    def build(self):
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())


class UsesStockLayers(Run):
    def build(self):
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        return nn.Sequential(normed, nn.utils.spectral_norm(nn.Linear(3, 3)), nn.LSTM(3, 3))

    def loss(self):
        return self.model(torch.randn(4, 3))[0].square().mean()


class SpawnsGenerators(Run):
    def __init__(self):
        super().__init__()
        self.state |= {"draws": np.random.default_rng(0), "seeds": np.random.SeedSequence(1)}

    def loss(self):
        children = self.state["draws"].spawn(1)[0], np.random.default_rng(self.state["seeds"].spawn(1)[0])
        return super().loss() * children[0].random() * children[1].random()


class WrapsALayer(Run):
    def change(self, step):
        if step == 1:
            self.model[0] = nn.Sequential(self.model[0], nn.Tanh())


class SwapsLayers(Run):
    def change(self, step):
        if step == 1:
            self.model[0], self.model[3] = self.model[3], self.model[0]


class ReplacesItsOptimizer(Run):
    def change(self, step):
        self.model.zero_grad()
        if step == 1:
            self.state["optimizer"] = torch.optim.Adam(self.model[0].parameters(), 0.2)
        self.optimizer = self.state["optimizer"]


class Bundle:
    def __init__(self, model, optimizer):
        self.model, self.optimizers = model, [optimizer]

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizers[0].state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizers[0].load_state_dict(state["optimizer"])


class GrowsAndAccumulatesInABundle(AddsLayers):
    def __init__(self):
        super().__init__()
        self.state = {"bundle": Bundle(self.model, self.optimizer)}

    def step(self, step):
        self.change(step)
        Accumulates.step(self, step)


class HoldsItsRate(Run):
    def optimize(self):
        self.rates = torch.tensor(0.05), torch.tensor(0.1)
        groups = [{"params": self.model[0].parameters(), "lr": self.rates[1]}, {"params": self.model[3].bias}]
        return torch.optim.Adam(groups, self.rates[0])

    def change(self, step):
        for rate in self.rates:
            rate.mul_(0.8)


class HoldsItsGradient(Run):
    def step(self, step):
        self.loss().backward()
        if step % 4 == 3:
            self.optimizer.step()
            self.flat.zero_()

    def optimize(self):
        self.flat = torch.zeros(9)
        self.model[0].weight.grad = self.flat.view(3, 3)
        return super().optimize()


class KeepsADistribution(Run):
    def loss(self):
        scale = self.model.noise.scale * 0.9 if hasattr(self.model, "noise") else 1.0
        self.model.noise = torch.distributions.Normal(torch.zeros(4, 3), scale)
        return self.model(self.model.noise.sample()).square().mean()


class HasAParticularObject(Run):
    """Its `state_dict()` draws a random number, and is refused while it is open."""

    is_open = False

    def __init__(self):
        super().__init__()
        self.state["itself"] = self

    def state_dict(self):
        assert not self.is_open
        return {"tag": torch.rand(1)}

    def load_state_dict(self, state):
        pass


class CachingRandom(random.Random):
    def __init__(self):
        super().__init__(1)
        self.spare = []

    def draw(self):
        self.spare = self.spare or [self.random() for _ in range(4)]
        return self.spare.pop()


class CachingGenerator(np.random.Generator):
    def draw(self):
        if not len(getattr(self, "block", ())):
            self.block = self.random(4)
        first, self.block = self.block[0], self.block[1:]
        return float(first)


class CountingGenerator(torch.Generator):
    def draw(self):
        self.count = getattr(self, "count", 0) + 1
        return torch.rand((), generator=self) * self.count


class SubclassesGenerators(Run):
    def __init__(self):
        super().__init__()
        self.state["draws"] = self.draws = [CachingRandom(), CachingGenerator(np.random.PCG64(1))]
        self.model.noise = CountingGenerator()

    def loss(self):
        return super().loss() * sum(each.draw() for each in (*self.draws, self.model.noise))


class HoldsLoaders(Run):
    def build(self):
        model, data = super().build(), torch.utils.data
        first, second = (torch.Generator().manual_seed(seed) for seed in (1, 2))
        model.loader = data.DataLoader(range(50), shuffle=True, generator=first)
        model.orders = [data.BatchSampler(data.RandomSampler(range(50), generator=second), 1, False)]
        return model

    def loss(self):
        return super().loss() * (1 + next(iter(self.model.loader))[0] + next(iter(self.model.orders[0]))[0])


EXACT = [
    *(SubclassesGenerators, HoldsLoaders),
    *(WrapsALayer, SwapsLayers, ReplacesItsOptimizer, GrowsAndAccumulatesInABundle, HoldsItsRate),
    *(HoldsItsGradient, KeepsADistribution, HasAParticularObject),
    *(Accumulates, AccumulatesInBareParameters, AccumulatesSparsely, Scales, FreezesAndAnneals, IsLazy),
    *(KeepsAttributes, HasAnOptimizerOfItsOwn, LeavesOutAParameter, HoldsOnlyTheScheduler, AddsAGroup),
    *(AddsLayers, ReplacesItsHead, UsesStockLayers, SpawnsGenerators, WrapsItsOptimizer),
]


@pytest.mark.parametrize("run", EXACT)
def test_a_run_that_is_broken_twice_ends_as_an_unbroken_one_does(run, tmp_path, caplog):
    unbroken = run().train(tmp_path / "unbroken", 8)

    for steps in (3, 5):
        run().train(tmp_path / "broken", steps)

    assert run().train(tmp_path / "broken", 8) == unbroken
    assert not caplog.text


class Meter:
    total = 0


def _count(run, step):
    run.model[0].meter.total += 1


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (_count, "model.0.meter"),
        (lambda run, step: next(run.model[0].order), "model.0.order"),
        (lambda run, step: setattr(run.model[0], "act", torch.tanh), "model.0.act"),
        (lambda run, step: run.model[0].register_forward_hook(lambda *_: None), "model.0.<hooks>"),
        (lambda run, step: run.model[0].bias.register_hook(lambda _: None), "model.0.bias.<hooks>"),
    ],
)
def test_what_changed_and_cannot_be_stored_is_named_at_the_save_and_the_resume(path, caplog, change, name):
    def made():
        run = type("Changing", (Run,), {"change": change})()
        run.model[0].meter, run.model[0].act, run.model[0].idle = Meter(), torch.relu, Meter()
        if "order" in name:
            run.model[0].order = itertools.cycle([1, 2])
        return run

    made().train(path, 2)
    assert caplog.text.count("hirsel:") == 1 and f"'{name}' changed in training, and will not" in caplog.text
    caplog.clear()
    resume(made().state, path)
    assert f"'{name}' changed in training, and could not be restored" in caplog.text


def test_an_object_may_refuse_at_steps_that_are_not_saved_unless_saves_are_by_the_clock(tmp_path, caplog):
    def train(every):
        run = HasAParticularObject()
        with Checkpointer(run.state, tmp_path / str(every), every) as checkpoints:
            for step in checkpoints.steps(4):
                run.is_open = step % 2 == 0
        return checkpoints.stats()["committed_step"]

    assert train(2) == 4 and "as on SIGTERM, will fail" in caplog.text
    with pytest.raises(Unstorable, match="'itself'"):
        train("5m")


def test_subtler_changes_are_named_too(path, caplog):
    def made():
        run, draws = Run(), torch.Generator()
        (model := run.model).meter, model.rule = Meter(), lambda x: x
        model.meter.counts, model.noise = [0] * 100, lambda: torch.rand(1, generator=draws)
        return run, [model[index].register_forward_hook(lambda *_: None) for index in (0, 1)]

    run, handles = made()
    with Checkpointer(run.state, path) as checkpoints:
        run.model.meter.counts[-1], run.model.rule = 1, lambda x: 2 * x
        run.model.noise()
        for handle in handles:
            handle.remove()
        run.model[1].register_forward_hook(lambda _, inputs, output: 2 * output)
        checkpoints.save(1)
    resume(made()[0].state, path)

    for name in ("meter", "rule", "noise", "0.<hooks>", "1.<hooks>"):
        assert caplog.text.count(f"'model.{name}'") == 2, name


def test_changed_strides_are_named_unless_the_program_sets_them_before_it_resumes(path, caplog):
    def made(memory_format):
        return {"model": nn.Sequential(nn.Conv2d(2, 2, 3)).to(memory_format=memory_format)}

    with Checkpointer(state := made(torch.contiguous_format), path) as checkpoints:
        state["model"].to(memory_format=torch.channels_last)
        checkpoints.save(1)
    resume(made(torch.channels_last), path)
    assert caplog.text.count("'model.0.weight.<strides>' changed in training") == 1

    resume(made(torch.contiguous_format), path)
    assert "'model.0.weight.<strides>' changed in training, and could not be restored" in caplog.text


def test_a_scheduler_of_another_class_is_named(path, caplog):
    run, schedulers = Run(), torch.optim.lr_scheduler
    save({"rate": schedulers.CosineAnnealingLR(run.optimizer, 9)} | run.state, path)

    resume({"rate": schedulers.StepLR(run.optimizer, 2)} | run.state, path)

    assert "'rate' is of type StepLR, but was saved as 'CosineAnnealingLR'" in caplog.text


def test_a_snapshot_of_a_generator_is_named_unless_it_is_a_global_one(path, caplog):
    own = {"a": torch.Generator().manual_seed(719).get_state(), "b": random.Random(719).getstate()}
    own["c"] = np.random.RandomState(719).get_state()
    harmless = {"a": torch.get_rng_state(), "b": random.getstate(), "c": np.random.get_state()}

    Checkpointer({"own": own, "harmless": harmless}, path).close()

    assert re.findall(r"'(\S+)' is a snapshot", caplog.text) == ["own.a", "own.b", "own.c"]


def test_a_closures_counter_and_a_scalers_open_step_are_named(path, caplog):
    run, calls = Scales(), []

    def rate(step):
        calls.append(step)
        return 1 / len(calls)

    run.state["rate"] = torch.optim.lr_scheduler.LambdaLR(run.optimizer, rate)
    with Checkpointer(run.state, path) as checkpoints:
        run.scaler.scale(run.loss()).backward()
        run.scaler.step(run.optimizer)
        run.state["rate"].step()
        checkpoints.save(1)

    assert "'scaler.<step before update()>', 'rate.lr_lambdas.0' changed in training" in caplog.text


def test_keys_that_were_saved_with_their_wrappers_still_load(path, process_group):
    """The first release kept every wrapper in the keys, but for the outermost."""
    old = Holding(None)
    old.state_dict = wrappers.unwrapped(saved := _wrapped("ddp compile"))[0].state_dict
    save({"model": old}, path)
    fresh = _wrapped("ddp, compile")

    resume({"model": fresh}, path)

    assert [each.tolist() for each in fresh.parameters()] == [each.tolist() for each in saved.parameters()]


def test_a_setting_that_the_program_changed_is_kept_and_named(path, caplog):
    Run().train(path, 1)
    (run := Run()).model[1].p = 0.7

    resume(run.state, path)

    assert run.model[1].p == 0.7 and "the program now makes 'model.1.p' differently" in caplog.text


def test_load_takes_grown_weights_and_leaves_gradients_and_modes(path):
    saved = AddsLayers()
    saved.train(path, 3)
    model = AddsLayers().model.eval()

    load({"model": model}, path, comm=False)

    inputs = torch.ones(2, 3)
    assert not model.training and all(each.grad is None for each in model.parameters())
    assert model.eval()(inputs).equal(saved.model.eval()(inputs))


def test_a_failed_resume_takes_its_growth_back(path):
    (saved := AddsLayers()).state["z"] = np.ones(2)
    saved.train(path, 3)
    (run := AddsLayers()).state["z"] = np.ones(3)

    with pytest.raises(Mismatch, match="'z' has the shape"):
        resume(run.state, path)

    assert (len(run.model), len(run.optimizer.param_groups)) == (2, 1)


def test_growth_that_needs_the_programs_code_is_refused_by_name(path):
    from torch.nn.utils import prune

    class Prunes(Run):
        def change(self, step):
            prune.l1_unstructured(self.model[0], "weight", 1)

    Prunes().train(path, 1)

    with pytest.raises(Mismatch, match=r"'model\.0\.weight' was added or changed .* it came with hooks"):
        resume(Prunes().state, path)


def test_each_kind_of_snapshot_is_named_before_the_first_step(path, caplog):
    run = Scales()
    objects = run.state | {"rate": torch.optim.lr_scheduler.StepLR(run.optimizer, 1), "order": Sampler(4, 2)}
    state = {key: each.state_dict() for key, each in objects.items()}

    with Checkpointer({"in": state}, path) as checkpoints:
        next(checkpoints.steps(1))

    assert re.findall(r"'in\.(\w+)' is a snapshot", caplog.text) == list(objects)


def test_the_parts_of_an_optimizers_snapshot_are_named(path, caplog):
    (run := Run()).step(0)
    alike = {"history": {0: {"step": 1, "sum": 2.0}}, "settings": {"lr": 0.1, "params": 7, "seed": 0}}
    snapshot = run.optimizer.state_dict()

    save({"moments": snapshot["state"], "groups": snapshot["param_groups"]} | alike, path)

    assert re.findall(r"'(\S+)' is a snapshot", caplog.text) == ["moments", "groups.0"]


def _wrapped(how):
    torch.manual_seed(len(how))
    compiled = (lambda module: torch.compile(module, backend="eager")) if "compile" in how else lambda x: x
    inner = compiled(nn.Sequential(compiled(nn.Linear(2, 2)), nn.Dropout()))
    if "ddp" in how:
        inner = type("MyDDP", (nn.parallel.DistributedDataParallel,), {})(checkpoint_wrapper(inner))
    return compiled(nn.ModuleDict({"module": inner}))


class Holding:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"inner": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["inner"])


@pytest.mark.parametrize(("then", "now"), [*itertools.permutations(["", "compile", "ddp compile"], 2)])
def test_wrappers_do_not_matter_at_any_depth(path, process_group, then, now, caplog):
    def state(how):
        return {"model": _wrapped(how), "held": Holding(_wrapped(how.removeprefix("ddp ")))}

    def weights(state):
        return [
            each.tolist() for model in (state["model"], state["held"].model) for each in model.parameters()
        ]

    save(saved := state(then), path)
    resume(fresh := state(now), path)

    assert weights(fresh) == weights(saved) and not caplog.text


@pytest.mark.parametrize("some_lack_one", [False, True])
def test_gradients_that_differ_go_back_to_their_ranks(path, some_lack_one, caplog):
    def model():
        return nn.ParameterList([torch.zeros(2), torch.zeros(2)])

    def saving(comm):
        parameters = model()
        for parameter in list(parameters)[comm.rank * some_lack_one :]:
            parameter.grad = torch.full((2,), comm.rank + 1.0)
        save({"model": parameters}, path, comm=comm)

    def resuming(comm):
        resume({"model": (parameters := model())}, path, comm=comm)
        return [each.grad is not None and each.grad[0].item() for each in parameters]

    on_ranks(2, saving)
    assert on_ranks(2, resuming) == [[1, 1], [not some_lack_one and 2, 2]] and not caplog.text
    assert on_ranks(1, resuming) == [[1, 1]] and "every rank now has rank 0's 'model.0.grad'" in caplog.text


@pytest.mark.parametrize(
    "value", [object(), torch.ones(1, device="meta"), Sharded(np.ones(2), (3,), (0,)), random.SystemRandom()]
)
def test_what_cannot_be_stored_is_refused_before_the_first_step(path, value):
    with Checkpointer({"bad": value}, path) as checkpoints, pytest.raises(Unstorable, match="'bad'"):
        next(checkpoints.steps(100))


def test_what_the_first_step_makes_is_refused_after_it(path):
    with Checkpointer(state := {}, path) as checkpoints, pytest.raises(Unstorable, match="'bad'"):
        for step in checkpoints.steps(100):
            state |= {"bad": object(), "step": step}

    assert state["step"] == 0


def test_real_ranks_resume_within_a_window_or_say_why_not(launch, path):
    cases = ("ddp", "zero", "fsdp", "fsdp-unsynced", "powersgd", "zero-alike")

    output = finished(launch.gloo(2, "hidden.py", path, *cases))

    assert {"ddp", "zero", "fsdp"} <= set(re.findall(r"(\S+) is exact", output)), output
    assert re.findall(r"hirsel: '(.*)' changed in training, and could not", output) == [
        "model.<gradients that FSDP has not reduced>",
        "model.<communication hook>",
    ]
    assert "hirsel:" not in output.partition("fsdp is exact")[0]
    assert "zero-alike is exact" in finished(launch.gloo(1, "hidden.py", path, "zero-alike"))
