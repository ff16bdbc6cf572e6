"""Linear regression with Hugging Face's accelerate, as written for `accelerate launch`."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_data() -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(512, 8, generator=generator)
    noise = 0.1 * torch.randn(512, 1, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(8, 1, generator=generator) + noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    accelerator = Accelerator()
    layer = nn.Linear(8, 1)
    model, optimizer, loader = accelerator.prepare(
        layer,
        torch.optim.SGD(layer.parameters(), lr=0.05),
        DataLoader(make_data(), batch_size=32, shuffle=True),
    )
    losses = []
    for _ in range(args.epochs):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())

    weights = sum(parameter.sum().item() for parameter in model.parameters())
    print(
        f"rank {accelerator.process_index} of {accelerator.num_processes} on {accelerator.device}: "
        f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, weights sum to {weights:.8f}"
    )
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
