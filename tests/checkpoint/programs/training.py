"""training.py KIND PATH STEPS [DROPOUT]: trains under DDP or FSDP2, and prints a hash of the result."""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from hirsel.checkpoint import Checkpointer, Sampler

kind, path, total, dropout = [*sys.argv[1:], 0][:4]
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(100, 7, dtype=torch.float64)
network = nn.Sequential(nn.Linear(7, 33), nn.Dropout(float(dropout)), nn.Tanh(), nn.Linear(33, 5)).double()
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(network)
else:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network, mesh=init_device_mesh("cpu", (ranks,)))
optimizer, sampler = torch.optim.Adam(model.parameters(), lr=0.01), Sampler(inputs, 12)
torch.manual_seed(1 + rank)

with Checkpointer({"model": model, "optimizer": optimizer, "sampler": sampler}, path, every=None) as saves:
    for _ in saves.steps(int(total)):
        optimizer.zero_grad()
        model(inputs[next(sampler)]).square().mean().backward()
        optimizer.step()

whole = torch.cat([(p.full_tensor() if kind == "fsdp" else p).detach().flatten() for p in model.parameters()])
if rank == 0:
    digest = hashlib.sha256(whole.numpy().tobytes()).hexdigest()
    os.write(1, f"result {saves.resumed and saves.resumed.step} {digest} {float(whole.norm())!r}\n".encode())
dist.barrier()
