"""Small data sets, of each kind that a resume treats differently."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


class Points(Dataset):
    """`noise` names the generators that each sample draws from, as augmentation would."""

    def __init__(self, count=22, noise=(), seed=0):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        self.noise, self.own = noise, np.random.default_rng(1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        draws = {
            "torch": lambda: torch.rand(()).item(),
            "numpy": np.random.rand,
            "python": random.random,
            "own": self.own.random,
        }
        inputs = self.inputs[index]
        return {"inputs": inputs + sum(draws[name]() for name in self.noise), "labels": inputs.sum()}


class Counted(Points):
    """The size of the file `loaded` is the number of samples that have been loaded."""

    def __getitem__(self, index):
        with open("loaded", "a") as file:
            file.write(".")
        return super().__getitem__(index)

    @staticmethod
    def take_count():
        count = os.path.getsize("loaded")
        os.remove("loaded")
        return count


class Fading(Points):
    """Its `scale` changes the samples, and its cache does not."""

    def __init__(self):
        super().__init__()
        self.scale, self.cache = 1.0, {}

    def __getitem__(self, index):
        self.cache[index] = index
        return super().__getitem__(index) | {"inputs": self.inputs[index] * self.scale}


class Stream(IterableDataset):
    def __init__(self, count=16):
        self.points = Points(count, ("numpy",))

    def __iter__(self):
        order = list(range(len(self.points)))
        random.shuffle(order)
        return (self.points[index] for index in order)


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    )
