"""Saving and loading 256 MiB, as 8 tensors and as 5,000, beside PyTorch's own ways. TMPDIR must be on a disk.

Usage: python benchmarks/checkpoints.py [stall] [durable] [loading] [training] [memory]
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from bench import chosen, row
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from hirsel.checkpoint import Checkpointer, load

MIB, ROUNDS = 2**20, 9
SHAPES = {"8 tensors": 8, "5,000 tensors": 5000}
steps = itertools.count(1)


def tensors(count: int, mib: int = 256) -> dict[str, torch.Tensor]:
    return {f"layer{number}": torch.rand(mib * MIB // 4 // count) for number in range(count)}


def race(*entrants: tuple[Callable[[], object], Callable[[], object]]) -> list[float]:
    """Each is what to time and what to do after it. Median milliseconds, after a round to warm up."""
    times = []
    for _, (timed, after) in itertools.product(range(ROUNDS + 1), entrants):
        began = time.perf_counter()
        timed()
        times.append(1000 * (time.perf_counter() - began))
        after()
    return [median(times[len(entrants) + at :: len(entrants)]) for at in range(len(entrants))]


def faster(measure: str, ours: float, peer: str, theirs: float, target: float) -> None:
    ratio = theirs / ours
    row(
        measure,
        f"{ours:.0f} ms ({ratio:.1f}x faster)",
        f"{peer}: {theirs:,.0f} ms",
        f"{target:g}x",
        ratio >= target,
    )


def stall(folder: Path) -> None:
    state, spare = tensors(8), tensors(8)
    with Checkpointer(state, folder / "large", keep=1) as saves:
        ours, copy = race(
            (lambda: saves.save(next(steps)), saves.wait),
            (lambda: [spare[key].copy_(value) for key, value in state.items()], lambda: None),
        )
    text = f"{ours:.0f} ms ({ours / copy:.2f}x)"
    row("Stall, 8 tensors", text, f"One copy: {copy:.0f} ms", "within 1.3x", ours <= 1.3 * copy)

    state, pending = tensors(5000), []
    stager = DefaultStager(StagingOptions(False, False, False, False))
    with Checkpointer(state, folder / "small", keep=1) as saves:
        ours, theirs = race(
            (lambda: saves.save(next(steps)), saves.wait),
            (
                lambda: pending.append(
                    dcp.async_save(state, checkpoint_id=folder / "dcp", async_stager=stager)
                ),
                lambda: (pending.pop().result(), shutil.rmtree(folder / "dcp")),
            ),
        )
    faster("Stall, 5,000 tensors", ours, "DCP with a reused stager", theirs, 4)


def torch_save(state: dict[str, torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def durable(folder: Path) -> None:
    """Neither side is timed while it deletes old files."""
    large, small = tensors(8), tensors(5000)
    peers = {
        "8 tensors": (large, "`torch.save` and fsync", lambda: torch_save(large, folder / "peer/file"), 1.5),
        "5,000 tensors": (small, "DCP", lambda: dcp.save(small, checkpoint_id=folder / "peer"), 10),
    }

    def tidy() -> None:
        for old in (*folder.glob("ours/0*"), *folder.glob("peer")):
            shutil.rmtree(old)
        (folder / "peer").mkdir()
        os.sync()

    for name, (state, peer, save, target) in peers.items():
        with Checkpointer(state, folder / "ours", keep=1000) as saves:
            ours, theirs = race((lambda s=saves: (s.save(next(steps)), s.wait()), tidy), (save, tidy))
        faster(f"Durable save, {name}", ours, peer, theirs, target)


def loading(folder: Path) -> None:
    for name, count in SHAPES.items():
        state, path = tensors(count), folder / str(count)
        with Checkpointer(state, path) as saves:
            saves.save(1)
        torch_save(state, folder / "file")
        ours, theirs = race(
            (lambda state=state, path=path: load(state, path), lambda: None),
            (lambda: torch.load(folder / "file"), lambda: None),
        )
        faster(f"Verified load from the page cache, {name}", ours, "`torch.load`", theirs, 3)


def training(folder: Path) -> None:
    """Steps are short, so that they suffer from any thread that takes the GIL."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.rand(64, 256)

    def rate(goes_on: Callable[[], bool]) -> float:
        began, count = time.perf_counter(), 0
        while goes_on():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            count += 1
        return count / (time.perf_counter() - began)

    for name, count in SHAPES.items():
        ratios = []
        with Checkpointer(tensors(count), folder / str(count), keep=1) as saves:
            for _ in range(2 * ROUNDS):
                until = time.perf_counter() + 0.2
                alone = rate(lambda until=until: time.perf_counter() < until)
                saves.save(next(steps))
                ratios.append(rate(lambda saves=saves: saves._saver.busy) / alone)
                saves.wait()
        speed = median(ratios[1:])
        row(f"Training speed during a save, {name}", f"{speed:.0%}", "With no save", "90%", speed >= 0.9)


def _extra_mib(folder: Path, count: int, mib: int) -> float:
    state = tensors(count, mib)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Checkpointer(state, folder, keep=1) as saves:
        for step in range(3):
            saves.save(step)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory(folder: Path) -> None:
    for (name, count), mib in itertools.product(SHAPES.items(), (256, 2560)):
        # From a small server, since a child's peak starts at its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as apart:
            extra = apart.submit(_extra_mib, folder, count, mib).result()
        measure = f"Extra memory to save {mib:,} MiB, {name}"
        row(measure, f"{extra:,.0f} MiB ({extra / mib:.2f}x)", "", "one copy, within 10%", extra <= 1.1 * mib)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1)
    for benchmark in chosen(stall, durable, loading, training, memory):
        with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
            benchmark(Path(folder))
