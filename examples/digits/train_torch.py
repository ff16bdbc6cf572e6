"""The network of train.py in PyTorch, on the device that the pool chose.

hirsel run --gpu 2GB --device-policy cuda-preferred python examples/digits/train_torch.py
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--hidden", type=int, default=64, help="units in the hidden layer")
    parser.add_argument("--rate", type=float, default=0.01, help="the learning rate")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    device = torch.device(os.environ.get("HIRSEL_DEVICE", "cpu"))
    print(f"device {device}")

    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), labels, stratify=labels, random_state=0)
    train_x, test_x, train_y, test_y = (torch.tensor(part, device=device) for part in parts)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, args.hidden), nn.ReLU(), nn.Linear(args.hidden, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.rate)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for batch in torch.randperm(len(train_x), device=device).split(64):
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        print(f"epoch {epoch} loss {total / len(train_x):.4f}")
    with torch.no_grad():
        print(f"accuracy {(model(test_x).argmax(dim=1) == test_y).float().mean():.4f}")


if __name__ == "__main__":
    main()
