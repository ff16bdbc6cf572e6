"""One rank of federated averaging: it trains on its node's own images, which never leave the node."""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from samples import BadFolder, make_ellipses, read_kvasir
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from unet import UNet

BATCH = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder in Kvasir-SEG's layout, on every node")
    parser.add_argument("--split", action="store_true", help="the nodes hold one set; each takes its part")
    parser.add_argument("--size", type=int, default=32, help="the side that images are scaled to")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", type=Path, help="where rank 0 writes the model")
    args = parser.parse_args()
    if args.size < 8 or args.size % 4:
        parser.error(f"--size {args.size} must be a multiple of 4, and at least 8")
    if args.save and os.environ.get("RANK", "0") == "0" and not args.save.parent.is_dir():
        parser.error(f"--save {args.save}: there is no folder {args.save.parent}")
    return args


def train_epoch(model: nn.Module, images: Tensor, masks: Tensor, device: torch.device) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randperm(len(images)).split(BATCH):
        logits, wanted = model(images[batch].to(device)), masks[batch].to(device)
        found = logits.sigmoid()
        # Most pixels are ground, so cross-entropy alone is long content with finding nothing.
        dice = 2 * (found * wanted).sum() / (found + wanted).sum()
        loss = binary_cross_entropy_with_logits(logits, wanted) + 1 - dice
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def total(values: Tensor) -> Tensor:
    """The sum over all ranks. It goes through the CPU, the one device that every node has."""
    values = values.cpu()
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


@torch.no_grad()
def average(model: nn.Module, count: int) -> None:
    """Replaces every rank's weights by their mean, in which each counts by its number of images."""
    weights = nn.utils.parameters_to_vector(model.parameters())
    mean = total(weights * count) / total(torch.tensor(float(count)))
    nn.utils.vector_to_parameters(mean.to(weights.device), model.parameters())


@torch.no_grad()
def evaluate(model: nn.Module, images: Tensor, masks: Tensor, device: torch.device) -> tuple[float, float]:
    """The loss and the Dice score, over the held-out images of all ranks."""
    logits = torch.cat([model(batch.to(device)).cpu() for batch in images.split(BATCH)])
    found = (logits > 0).float()
    own_loss = binary_cross_entropy_with_logits(logits, masks, reduction="sum")
    sums = torch.tensor([own_loss, masks.numel(), (found * masks).sum(), (found + masks).sum()])
    loss, pixels, overlap, areas = total(sums).tolist()
    return loss / pixels, 2 * overlap / max(areas, 1)


def main() -> None:
    args = parse_arguments()
    device = torch.device(os.environ.get("HIRSEL_DEVICE", "cpu"))
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if args.data:
        part = slice(rank, None, ranks) if args.split else slice(None)
        images, masks = read_kvasir(args.data, args.size, part)
    else:
        images, masks = make_ellipses(60, args.size, seed=rank)
    held = max(1, len(images) // 5)
    print(f"rank {rank} trains on {len(images) - held} images and holds out {held}, on {device}")

    if ranks > 1:
        dist.init_process_group("gloo")  # NCCL would need a GPU on every node
    torch.manual_seed(0)
    model = UNet().to(device)
    for number in range(args.rounds + 1):
        if number:
            train_epoch(model, images[held:], masks[held:], device)
        average(model, len(images) - held)
        loss, dice = evaluate(model, images[:held], masks[:held], device)
        if rank == 0:
            print(f"round {number}: held-out loss {loss:.4f}, Dice {dice:.3f}")

    weights = sum(parameter.sum().item() for parameter in model.cpu().parameters())
    print(f"rank {rank} ends with weights that sum to {weights:.6f}")
    if args.save and rank == 0:
        torch.save(model.state_dict(), args.save)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except BadFolder as error:
        sys.exit(str(error))
