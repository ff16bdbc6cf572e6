"""Linear regression with DistributedDataParallel, as written for torchrun: NCCL on GPUs, gloo on CPUs."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_data() -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(512, 8, generator=generator)
    noise = 0.1 * torch.randn(512, 1, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(8, 1, generator=generator) + noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    data = make_data()
    sampler = DistributedSampler(data)
    model = DistributedDataParallel(nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, batch_size=32, sampler=sampler):
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

    # Ranks start from different weights and see different data, so only training together makes these agree.
    weights = sum(parameter.sum().item() for parameter in model.parameters())
    print(
        f"rank {dist.get_rank()} of {dist.get_world_size()} on {device}: "
        f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, weights sum to {weights:.8f}"
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
