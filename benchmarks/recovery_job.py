"""recovery_job.py hirsel|torch FOLDER WIDTH SECONDS: the DDP training that `recovery.py` interrupts."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def make(width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(
        *(each for _ in range(19) for each in (nn.Linear(width, width), nn.LayerNorm(width)))
    )
    return model, torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def main(way: str, folder: Path, width: int, interval: float) -> None:
    dist.init_process_group("gloo")
    bare, optimizer = make(width)
    model = nn.parallel.DistributedDataParallel(bare)
    (folder / f"pid-{dist.get_rank()}").write_text(str(os.getpid()))

    def train() -> None:
        batch = torch.randn(8, width)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if way == "hirsel":
        from hirsel.checkpoint import Checkpointer

        state = {"model": model, "optimizer": optimizer}
        with Checkpointer(state, folder / "saves", every=f"{interval:.3f}s", keep=1) as checkpoints:
            for _ in checkpoints.steps(10**9):
                train()
        return
    file, start = folder / "saved.pt", 0
    if file.exists():
        saved = torch.load(file)
        bare.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    due = time.monotonic() + interval
    for step in itertools.count(start + 1):
        train()
        if dist.get_rank() == 0 and time.monotonic() >= due:
            state = {"model": bare.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / "new.pt")
            os.replace(folder / "new.pt", file)
            due = time.monotonic() + interval


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
