"""hidden.py FOLDER CASE...: trains each case unbroken, and broken within a window of accumulation."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from hirsel.checkpoint import Checkpointer

folder, rank = sys.argv[1], dist.get_rank()


def train(case, name, steps):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    if case.startswith("fsdp"):
        model = fully_shard(layers, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    if case == "powersgd":
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if case.startswith("zero"):
        optimizer = ZeroRedundancyOptimizer(layers[:2].parameters(), torch.optim.Adam, lr=0.1)
    torch.manual_seed(rank if case != "zero-alike" else 0)
    with Checkpointer({"model": model, "optimizer": optimizer}, f"{folder}/{case}-{name}") as checkpoints:
        for step in checkpoints.steps(steps):
            if case.startswith("zero") and step == 1:
                optimizer.add_param_group({"params": list(layers[2].parameters())})
            if case == "fsdp-unsynced":
                model.set_requires_gradient_sync(step % 3 == 2)
            is_local = step % 3 != 2 and case in ("ddp", "zero")
            with model.no_sync() if is_local else contextlib.nullcontext():
                model(torch.randn(4, 4)).square().mean().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.param_groups[0]["lr"] *= 0.5
                model.zero_grad()
    return torch.cat([getattr(each, "full_tensor", each.detach)().flatten() for each in model.parameters()])


for case in sys.argv[2:]:
    if case == "zero-alike" and dist.get_world_size() == 2:  # another rank count takes this one up
        train(case, "broken", 3)
        continue
    unbroken = train(case, "unbroken", 9)
    if case != "zero-alike":
        train(case, "broken", 4)
    resumed = train(case, "broken", 9)
    if rank == 0:
        print(case, "is exact" if resumed.equal(unbroken) else "differs", flush=True)
dist.destroy_process_group()
