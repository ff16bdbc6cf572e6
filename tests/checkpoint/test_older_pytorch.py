"""Checkpoints where PyTorch's packages lie as in 2.4, which has DTensor only under a private name."""

import sys
import types

import pytest
from checkpoint.threads import resume, save


@pytest.fixture
def torch(process_group):
    import torch.distributed._tensor

    return torch


def test_dtensors_and_plain_tensors_resume_with_no_public_dtensor(torch, path, monkeypatch):
    private = torch.distributed._tensor
    mesh = private.DeviceMesh("cpu", [0])

    def made(scale):
        sharded = private.DTensor.from_local(torch.arange(6.0).view(3, 2) * scale, mesh, [private.Shard(0)])
        optimizer = torch.optim.SGD([weight := torch.nn.Parameter(sharded)], momentum=0.9)
        if scale:
            optimizer.state[weight]["momentum_buffer"] = sharded * 2
        return {"weight": weight, "optimizer": optimizer, "plain": torch.ones(2) * scale}

    saved, state = made(1), made(0)
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", types.ModuleType("tensor"))
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor._utils", None)

    save(saved, path)
    resume(state, path)

    monkeypatch.undo()
    momentum = state["optimizer"].state[state["weight"]]["momentum_buffer"]
    assert state["plain"].tolist() == [1, 1]
    assert state["weight"].to_local().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert momentum.to_local().tolist() == [[0, 2], [4, 6], [8, 10]]
