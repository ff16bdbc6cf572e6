"""Saving and loading 256 MiB, as 8 tensors and as 5,000, beside PyTorch's ways. TMPDIR must be on a disk."""

from __future__ import annotations

import functools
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

import torch
import torch.distributed.checkpoint as dcp
from bench import at_least, compare, faster, interleave, main, milliseconds, size, within
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from hirsel.checkpoint import Checkpointer, load

MIB, STATE_MIB, MANY = 2**20, size(256, 16), size(5000, 200)
LARGE, SMALL = "8 tensors", f"{MANY:,} tensors"
SHAPES = {LARGE: 8, SMALL: MANY}
steps = itertools.count(1)


def tensors(count: int, mib: int = STATE_MIB) -> dict[str, torch.Tensor]:
    return {f"layer{number}": torch.rand(mib * MIB // 4 // count) for number in range(count)}


def race(rounds: int, *entrants: tuple[Callable[[], object], Callable[[], object]]) -> list[list[float]]:
    """Each is what to time and what to do after it. Milliseconds a round, after one to warm up."""

    def run(timed: Callable[[], object], after: Callable[[], object]) -> float:
        took = milliseconds(timed)
        after()
        return took

    return [
        times[1:] for times in interleave(rounds + 1, *(functools.partial(run, *each) for each in entrants))
    ]


def in_a_folder(benchmark: Callable[[Path], None]) -> Callable[[], None]:
    @functools.wraps(benchmark)
    def run() -> None:
        with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
            benchmark(Path(folder))

    return run


@in_a_folder
def stall(folder: Path) -> None:
    state, spare = tensors(8), tensors(8)
    with Checkpointer(state, folder / "large", keep=1) as saves:
        ours, copy = race(
            5,
            (lambda: saves.save(next(steps)), saves.wait),
            (lambda: [spare[key].copy_(value) for key, value in state.items()], lambda: None),
        )
    compare(f"A checkpoint's stall, {LARGE}", ours, "One memory copy", copy, " ms", within(1.3))

    state, pending = tensors(MANY), []
    stager = DefaultStager(StagingOptions(False, False, False, False))
    with Checkpointer(state, folder / "small", keep=1) as saves:
        ours, theirs = race(
            3,
            (lambda: saves.save(next(steps)), saves.wait),
            (
                lambda: pending.append(
                    dcp.async_save(state, checkpoint_id=folder / "dcp", async_stager=stager)
                ),
                lambda: (pending.pop().result(), shutil.rmtree(folder / "dcp")),
            ),
        )
    compare(f"A checkpoint's stall, {SMALL}", ours, "DCP with a reused stager", theirs, " ms", faster(4))


def torch_save(state: dict[str, torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


@in_a_folder
def durable(folder: Path) -> None:
    """Neither side is timed while it deletes old files."""
    large, small = tensors(8), tensors(MANY)
    peers = {
        LARGE: (large, "`torch.save` and fsync", lambda: torch_save(large, folder / "peer/file"), 1.5, 5),
        SMALL: (small, "DCP", lambda: dcp.save(small, checkpoint_id=folder / "peer"), 10, 3),
    }

    def tidy() -> None:
        for old in (*folder.glob("ours/0*"), *folder.glob("peer")):
            shutil.rmtree(old)
        (folder / "peer").mkdir()
        os.sync()

    for name, (state, peer, save, target, rounds) in peers.items():
        with Checkpointer(state, folder / "ours", keep=1000) as saves:
            ours, theirs = race(rounds, (lambda s=saves: (s.save(next(steps)), s.wait()), tidy), (save, tidy))
        compare(f"Durable save, {name}", ours, peer, theirs, " ms", faster(target))


@in_a_folder
def loading(folder: Path) -> None:
    for name, count in SHAPES.items():
        state, path = tensors(count), folder / str(count)
        with Checkpointer(state, path) as saves:
            saves.save(1)
        torch_save(state, folder / "file")
        ours, theirs = race(
            5,
            (lambda state=state, path=path: load(state, path), lambda: None),
            (lambda: torch.load(folder / "file"), lambda: None),
        )
        compare(f"Verified load from the page cache, {name}", ours, "`torch.load`", theirs, " ms", faster(3))


@in_a_folder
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

    def alone() -> float:
        until = time.perf_counter() + 0.2
        return rate(lambda: time.perf_counter() < until)

    def while_saving(saves: Checkpointer) -> float:
        saves.save(next(steps))
        speed = rate(lambda: saves._saver.busy)
        saves.wait()
        return speed

    for name, count in SHAPES.items():
        with Checkpointer(tensors(count), folder / str(count), keep=1) as saves:
            ours, theirs = interleave(8, functools.partial(while_saving, saves), alone)
        measure = f"Training during a save, {name}"
        compare(measure, ours[1:], "With no save", theirs[1:], " steps a second", at_least(0.9))


def _extra_mib(folder: Path, count: int, mib: int) -> float:
    state = tensors(count, mib)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Checkpointer(state, folder, keep=1) as saves:
        for step in range(2):
            saves.save(step)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@in_a_folder
def memory(folder: Path) -> None:
    for (name, count), mib in itertools.product(SHAPES.items(), (STATE_MIB, 10 * STATE_MIB)):
        # From a small server, since a child's peak starts at its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as apart:
            extra = apart.submit(_extra_mib, folder, count, mib).result()
        compare(
            f"Extra memory to save {mib:,} MiB in {name}", [extra], "The state", [mib], " MiB", within(1.1)
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1)
    main(stall, durable, loading, training, memory)
