"""PyTorch's values, on one rank."""

import copy

import pytest
from checkpoint.launching import need_torch
from checkpoint.threads import resume, save

from hirsel.checkpoint import Sampler

TYPES = "bool uint8 int16 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn"


@pytest.fixture
def torch():
    need_torch()
    import torch

    return torch


def test_tensors_of_every_type_and_layout_are_filled_in_place(torch, path):
    def made(scale):
        state = {}
        for name in TYPES.split():
            whole = (torch.arange(24.0).reshape(1, 2, 3, 4) % 5 * scale).to(getattr(torch, name))
            views = (whole, whole[0, 0].T, whole[..., ::2], whole[0, 1, 2, 2], whole[:0])
            state[name] = [view.clone(memory_format=torch.preserve_format) for view in views]
            state[name].append(whole.clone()[..., 1::2])
            state[name].append(whole.contiguous(memory_format=torch.channels_last))
        return state

    save(made(1), path)
    state = made(0)
    held = {name: list(tensors) for name, tensors in state.items()}
    resume(state, path)

    for name, tensors in made(1).items():
        assert [each.tolist() for each in held[name]] == [each.tolist() for each in tensors], name


def test_sparse_tensors_keep_their_layouts(torch, path):
    dense = torch.eye(4) * 3
    save({"coo": dense.to_sparse(), "csr": dense.to_sparse_csr()}, path)
    state = {"coo": (0 * dense).to_sparse(), "csr": (0 * dense).to_sparse_csr()}

    resume(state, path)

    assert [each.layout for each in state.values()] == [torch.sparse_coo, torch.sparse_csr]
    assert all(torch.equal(each.to_dense(), dense) for each in state.values())


def test_tied_weights_and_a_fresh_optimizer_take_the_same_next_step(torch, path):
    def made():
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).bfloat16()
        model[1].weight = model[0].weight
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 8).bfloat16()).square().sum().backward()
        state["optimizer"].step()
        return copy.deepcopy(state["model"].state_dict())

    step(first := made())
    for kept in first["optimizer"].state.values():
        kept["precise"] = torch.full((3,), 1 / 3)  # as a float32 master copy is
    save(first, path)
    expected = step(first)

    resume(second := made(), path)

    torch.testing.assert_close(step(second), expected, rtol=0, atol=0)
    assert second["model"][1].weight is second["model"][0].weight
    assert {kept["precise"].dtype for kept in second["optimizer"].state.values()} == {torch.float32}


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        import torch

        return index + torch.rand(())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_that_reads_ahead_resumes_its_samples_and_their_noise(torch, path):
    def taken(sampler, count):
        batches = sampler.batches(Noisy(), num_workers=1, multiprocessing_context="fork")
        return [next(batches).tolist() for _ in range(count)]

    unbroken = taken(Sampler(10, 4), 7)
    before = taken(sampler := Sampler(10, 4), 3)
    save({"sampler": sampler}, path)

    resume({"sampler": (sampler := Sampler(10, 4))}, path)

    assert before + taken(sampler, 4) == unbroken
