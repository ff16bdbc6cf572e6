"""What saving and recovering cost a training, beside the usual ways. TMPDIR must be on a disk.

`steps_that_count` takes about six minutes.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from bench import CannotRun, at_least, compare, faster, main, milliseconds, size
from pools import BIN, fresh_home, hirsel
from recovery_job import make

from hirsel.checkpoint import Checkpointer, resumable

JOB = Path(__file__).with_name("recovery_job.py")
PERIOD = size(45, 30)
"""Seconds between faults."""
WIDTH = size(2048, 128)
"""At full size the model has 80 million parameters."""


def trainer_stall() -> None:
    """One Trainer saves in both ways, at different steps. Timed from one step's end to the next's start."""
    if not find_spec("transformers"):
        raise CannotRun("it needs transformers")
    import transformers

    rounds, gaps = size(5, 2), {}

    class Timer(transformers.TrainerCallback):
        ended = 0.0

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step % 2 == 1  # Hirsel saves at the even steps
            for thread in threading.enumerate():  # neither side waits for the other's writes
                if thread.name == "hirsel-save":
                    thread.join()
            os.sync()
            self.ended = time.perf_counter()

        def on_step_begin(self, args, state, control, **_):
            gaps[state.global_step] = (time.perf_counter() - self.ended) * 1000

    shape = transformers.GPT2Config(n_layer=6, n_embd=size(768, 24))  # at full size, DistilGPT2's
    model, tokens = transformers.GPT2LMHeadModel(shape), torch.arange(8)
    with (
        tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder,
        contextlib.redirect_stdout(sys.stderr),
    ):
        arguments = transformers.TrainingArguments(
            f"{folder}/own",
            max_steps=2 * rounds + 3,
            per_device_train_batch_size=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"input_ids": tokens, "labels": tokens}] * 100
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Timer()])
        resumable(trainer, f"{folder}/ours", every=2, keep=1).train()
    ours, theirs = (
        [gaps[first + 2 * each] for each in range(rounds)] for first in (4, 3)
    )  # after a first of each
    measure = (
        f"Stall for a save under `Trainer`, {model.num_parameters() / 1e6:.0f} million parameters and Adam"
    )
    compare(measure, ours, "Its own save", theirs, " ms", faster(4))


def save_costs() -> tuple[float, float]:
    """The seconds for which a save holds training up: Hirsel's, and `torch.save`."""
    model, optimizer = make(WIDTH)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
        with Checkpointer({"model": model, "optimizer": optimizer}, folder) as saves:
            saves.save(1)
            saves.wait()
            # On a CPU, the writing in the background takes time from training too.
            began = time.process_time()
            saves.save(2)
            saves.wait()
            ours = (time.process_time() - began) / 2  # two ranks share the work
        theirs = milliseconds(
            lambda: torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/file")
        )
    return ours, theirs / 1000


@contextlib.contextmanager
def in_a_pool(folder: Path, interval: float) -> Iterator[Callable[[], int]]:
    """Run the job. What it gives says, afterwards, from which step another attempt would begin."""

    def saved() -> int:
        listed = json.loads(hirsel("checkpoint", "ls", "--json", str(folder / "saves")))
        return max((each["step"] for each in listed if each["state"] == "committed"), default=0)

    job = hirsel(
        "submit", "-n", "2", sys.executable, *map(str, (JOB, "hirsel", folder, WIDTH, interval))
    ).strip()
    try:
        yield saved
    finally:
        hirsel("cancel", job, "--grace", "0")
        with contextlib.suppress(subprocess.CalledProcessError):
            hirsel("wait", job)


@contextlib.contextmanager
def under_torchrun(folder: Path, interval: float) -> Iterator[Callable[[], int]]:
    def saved() -> int:
        return torch.load(folder / "saved.pt", mmap=True)["step"] if (folder / "saved.pt").exists() else 0

    options = ("--nproc-per-node", 2, "--max-restarts", 9, "--local-addr", "127.0.0.1")
    options += ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    command = (BIN / "torchrun", *options, JOB, "torch", folder, WIDTH, interval)
    # With the agent's store, restarted ranks can read their predecessors' addresses and fail to connect.
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    with psutil.Popen(list(map(str, command)), env=env, stderr=subprocess.DEVNULL) as agent:
        try:
            yield saved
        finally:
            for process in (*agent.children(recursive=True), agent):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def rate(launch: Callable, interval: float) -> float:
    """Steps a minute that are saved after a period that ends in SIGTERM, and one that ends in SIGKILL."""
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as name:
        folder, began = Path(name), time.monotonic()
        with launch(folder, interval) as saved:
            ended = []
            for number, fault in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
                time.sleep(max(began + number * PERIOD - time.monotonic(), 0))
                ranks = [int(path.read_text()) for path in folder.glob("pid-*")]
                if len(ranks) != 2 or set(ranks) & set(ended):
                    raise CannotRun(f"the ranks of {launch.__name__} had not begun to train after {PERIOD} s")
                for pid in (ended := ranks):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, fault)
        return saved() * 60 / (2 * PERIOD)


def steps_that_count() -> None:
    """Each side runs at two intervals around Young's optimum for its costs, and the better one counts."""
    cost, peers_cost = save_costs()
    # Hirsel saves on SIGTERM, so only every other fault loses it any work.
    best, peers_best = math.sqrt(2 * cost * 2 * PERIOD), math.sqrt(2 * peers_cost * PERIOD)
    ours, theirs = [], []
    with fresh_home():
        hirsel("up", "--cpus", "2")
        for factor in size((0.7, 1.3), (1,)):
            ours.append((rate(in_a_pool, best * factor), best * factor))
            theirs.append((rate(under_torchrun, peers_best * factor), peers_best * factor))
    (steps, interval), (peers_steps, peers_interval) = max(ours), max(theirs)
    compare(
        f"Steps that count a minute, 2 ranks, a fault every {PERIOD} s, saving every {interval:.1f} s",
        [steps],
        f"`torchrun` and `torch.save` every {peers_interval:.1f} s",
        [peers_steps],
        "",
        at_least(1.25),
    )


if __name__ == "__main__":
    main(trainer_stall, steps_that_count)
