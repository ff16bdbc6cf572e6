"""DDP training that can be killed at any moment, and goes on at any rank count.

    hirsel run -n 3 python examples/resume/train.py
    torchrun --nproc-per-node 2 examples/resume/train.py --checkpoints /tmp/spirals

Each step takes the same samples whatever the rank count, so the result changes only by rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hirsel.checkpoint import Checkpointer, Sampler


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % 3
    radius = torch.rand(count, generator=generator)
    angle = 4 * radius + 2 * torch.pi * labels / 3 + 0.3 * torch.randn(count, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    parser = argparse.ArgumentParser(description="DDP training that resumes at any rank count.")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--checkpoints", help="the folder; in a pool, the job's own by default")
    args = parser.parse_args()

    device, ranks = torch.device("cpu"), int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        device = torch.device(os.environ.get("HIRSEL_DEVICE", f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank() if ranks > 1 else 0

    torch.manual_seed(0)
    points, labels = (each.to(device) for each in spirals(3000))
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 3)).to(device)
    model = DistributedDataParallel(network) if ranks > 1 else network
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.999)
    sampler = Sampler(points, batch_size=128)

    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler}
    with Checkpointer(state, args.checkpoints, every=args.every) as checkpoints:
        if (resumed := checkpoints.maybe_resume()) and rank == 0:
            print(f"resumed from step {resumed.step}, which {resumed.ranks} ranks saved", flush=True)
        for _ in checkpoints.steps(args.steps):
            batch = next(sampler)
            loss = nn.functional.cross_entropy(model(points[batch]), labels[batch], reduction="sum")
            optimizer.zero_grad()
            # DDP averages over the ranks, whose shares of a batch need not be equal.
            (loss * ranks / sampler.batch_size).backward()
            optimizer.step()
            schedule.step()

    if rank == 0:
        loss = nn.functional.cross_entropy(network(points), labels)
        print(f"step {args.steps} on {ranks} ranks: loss {loss.item():.8f}")
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
