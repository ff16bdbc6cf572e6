"""Images, N x 3 x size x size from 0 to 1, with their masks, N x 1 x size x size of 0 or 1."""

from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import Tensor


class BadFolder(Exception):
    pass


def read_kvasir(folder: Path, size: int, part: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """Reads `images/NAME.jpg` and `masks/NAME.jpg`, of any size. `part` chooses among the sorted names."""
    paths = sorted(
        path
        for path in folder.glob("images/*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    )[part]
    if len(paths) < 2:
        raise BadFolder(f"{folder / 'images'} must hold at least 2 JPEGs for this node, and has {len(paths)}")
    images = torch.stack([_read(path, "RGB", size) for path in paths])
    masks = torch.stack([_read(folder / "masks" / path.name, "L", size) for path in paths])
    return images, (masks > 0.5).float()  # JPEG leaves a mask's edges grey


def _read(path: Path, mode: str, size: int) -> Tensor:
    try:
        with Image.open(path) as image:
            pixels = numpy.array(image.convert(mode).resize((size, size), Image.Resampling.BILINEAR))
    except OSError as error:
        raise BadFolder(f"cannot read {path}: {error.strerror or 'it is not a whole image'}") from None
    return torch.from_numpy(pixels).reshape(size, size, -1).permute(2, 0, 1) / 255


def make_ellipses(count: int, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """A reddish ellipse on a noisy ground. Each seed has a tint of its own, as each site's camera would."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(*shape, 1, 1, generator=generator)

    axis = torch.linspace(0, 1, size)
    across = (axis - uniform(0.25, 0.75, count, 1)) / uniform(0.12, 0.3, count, 1)
    down = (axis[:, None] - uniform(0.25, 0.75, count, 1)) / uniform(0.12, 0.3, count, 1)
    masks = (across**2 + down**2 < 1).float()
    red = torch.tensor([0.3, 0.05, -0.1]).reshape(3, 1, 1)
    noise = 0.15 * torch.randn(count, 3, size, size, generator=generator)
    return (uniform(0.3, 0.5, 3) + masks * red + noise).clamp(0, 1), masks
