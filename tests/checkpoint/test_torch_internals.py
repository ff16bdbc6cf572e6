"""Each private name of PyTorch that checkpoints use is still there, and is used in one module only."""

import ast
import importlib
from pathlib import Path

import pytest

from hirsel import checkpoint
from hirsel.checkpoint.state import torch_internals as internals


@pytest.fixture
def torch(process_group):
    import torch.distributed.tensor

    return torch


def test_a_dtensor_gives_its_shard_its_geometry_and_its_storage(torch):
    package = internals.dtensor_package()
    mesh, placements, part = package.DeviceMesh("cpu", [0]), [package.Shard(0)], torch.ones(3, 2)
    pending = importlib.import_module("torch.distributed._functional_collectives").AsyncCollectiveTensor

    shard = internals.local_shard(package.DTensor.from_local(part, mesh, placements))

    assert internals.storage_id(shard) == internals.storage_id(part) != internals.storage_id(part.clone())
    assert internals.shard_geometry((3, 2), mesh, placements) == ((3, 2), (0, 0))
    assert type(internals.local_shard(package.DTensor.from_local(pending(part), mesh))) is torch.Tensor


def test_sparse_and_quantized_tensors_come_apart_and_together(torch):
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    integers, scales = torch.tensor([2, 4], dtype=torch.int8), torch.tensor([0.5, 2], dtype=torch.float64)

    assert [each.tolist() for each in internals.uncoalesced_parts(sparse)] == [[[1, 1]], [2, 3]]
    assert internals.quantized(torch, integers, 0.5, 0).dequantize().tolist() == [1, 2]
    assert internals.quantized(torch, integers, scales, torch.tensor([0, 0]), 0).dequantize().tolist() == [
        1,
        8,
    ]


def test_a_process_group_gives_its_store(torch):
    assert isinstance(internals.store_of(torch.distributed.group.WORLD), torch.distributed.Store)


def test_a_compiled_module_gives_the_original(torch):
    model = torch.nn.Linear(1, 1)

    assert internals.uncompiled(torch.compile(model, backend="eager")) is model
    assert internals.uncompiled(model) is None


@pytest.mark.parametrize("hook", ["state_dict_post", "load_state_dict_pre", "load_state_dict_post"])
def test_a_module_loads_in_place_until_it_has_a_hook(torch, hook):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    assert internals.loads_in_place(model)

    getattr(model[0], f"register_{hook}_hook")(lambda *_: None)

    assert not internals.loads_in_place(model)


def test_the_hooks_of_fsdp2_are_known(torch):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(2, 2), mesh=internals.dtensor_package().DeviceMesh("cpu", [0]))

    assert internals.loads_in_place(model)


def test_each_kind_of_gradient_hook_is_seen(torch):
    from torch.distributed.optim import _apply_optimizer_in_backward

    plain, before, after, stepped = parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(4)]
    before.register_hook(lambda _: None)
    after.register_post_accumulate_grad_hook(lambda _: None)
    _apply_optimizer_in_backward(torch.optim.SGD, [stepped], {"lr": 1})

    assert [internals.has_gradient_hooks(each) for each in parameters] == [
        each is not plain for each in parameters
    ]


def test_only_a_communication_hook_that_may_keep_state_is_seen(torch):
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    known, unknown = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)) for _ in range(2))
    known.register_comm_hook(None, default_hooks.allreduce_hook)
    unknown.register_comm_hook(None, debugging_hooks.noop_hook)

    assert not internals.has_stateful_comm_hook(known) and internals.has_stateful_comm_hook(unknown)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_buckets_are_regrouped_in_the_order_that_gradients_become_ready(torch, order):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    first, second = (list(ddp.parameters())[index] for index in order)
    assert not internals.rebuild_buckets(ddp)

    internals.run_backward(ddp, second.sum() + first.sum())

    assert internals.rebuild_buckets(ddp) and internals.rebuild_buckets(ddp)
    assert list(map(id, internals.bucketed_parameters(ddp))) == [id(first), id(second)]


def test_a_loaders_persistent_workers_are_seen_and_ended(torch):
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not internals.has_workers(loader)
    assert len(list(loader)) == 2 and internals.has_workers(loader)

    internals.end_workers(loader)

    assert not internals.has_workers(loader) and len(list(loader)) == 2
    internals.end_workers(loader)


def test_no_other_module_of_the_library_uses_a_private_name_of_another_package():
    """Each framework's adapter has that framework's, and is tested with its oldest and newest releases."""
    top = Path(checkpoint.__file__).parent
    adapters = {top / "trainers/huggingface.py", *top.glob("trainers/lightning/*.py")}
    paths = set(top.rglob("*.py")) - {Path(internals.__file__)} - adapters
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
    of_python = {"_fields", "_exit", "_getframe", "_current_exceptions"}

    private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}

    assert private - own - of_python == set()
