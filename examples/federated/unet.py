"""A small U-Net that gives one logit for each pixel. Both sides of an image must be multiples of 4."""

import torch
from torch import Tensor, nn


def block(inputs: int, outputs: int) -> nn.Sequential:
    # Batch norm would keep statistics of one node's own images, which average badly.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.bottom = block(2 * width, 4 * width)
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)
        # So few random weights often lean all one way, and then no pixel is found for many rounds.
        with torch.no_grad():
            self.head.weight.view(-1).copy_(torch.linspace(-1, 1, width))
            self.head.bias.zero_()

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            skips.append(layer(features))
            features = nn.functional.max_pool2d(skips[-1], 2)
        features = self.bottom(features)
        for layer in self.up:
            larger = nn.functional.interpolate(features, scale_factor=2)
            features = layer(torch.cat([larger, skips.pop()], dim=1))
        return self.head(features)
