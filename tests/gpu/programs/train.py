"""Trains on the card with dropout, and prints a digest. The first attempt dies at step DIE_AT."""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

from hirsel.checkpoint import Checkpointer

die_at, backend = int(sys.argv[1]), sys.argv[2]
device = torch.device(os.environ["HIRSEL_DEVICE"])
assert device.type == "cuda"
torch.cuda.set_device(device)
torch.manual_seed(0)
network = model = nn.Sequential(nn.Linear(512, 2048), nn.Dropout(0.3), nn.Linear(2048, 512)).to(device)
if backend != "none":
    dist.init_process_group(backend)
    model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
odd = {
    "bfloat16": torch.zeros(33, 7, dtype=torch.bfloat16, device=device),
    "transposed": torch.zeros(64, 48, device=device).T,
    "scalar": torch.zeros((), dtype=torch.int64, device=device),
}
held_out = torch.randn(256, 512, device=device)


@torch.no_grad()
def held_out_loss():
    loss = nn.functional.mse_loss(network.eval()(held_out), held_out).item()
    network.train()
    return loss


untrained = held_out_loss()
with Checkpointer({"model": model, "optimizer": optimizer, "odd": odd}, every=10) as checkpoints:
    if resumed := checkpoints.maybe_resume():
        print(f"resumed from {resumed.step}")
    for step in checkpoints.steps(60):
        if step == die_at and os.environ["HIRSEL_ATTEMPT"] == "1":
            checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(64, 512, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        for tensor in odd.values():
            tensor += (torch.rand(tensor.shape, device=device) * 5).to(tensor.dtype)
assert held_out_loss() < 0.8 * untrained, (untrained, held_out_loss())
tensors = [*network.parameters(), *odd.values()]
print(hashlib.sha256(b"".join(each.detach().float().cpu().numpy().tobytes() for each in tensors)).hexdigest())
if backend != "none":
    dist.destroy_process_group()
