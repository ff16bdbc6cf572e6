"""Runs a grid of training tasks on a throw-away pool, prints their results, and leaves nothing behind."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import hirsel

TRAIN = Path(__file__).resolve().with_name("train.py")
GRID = {"hidden": (8, 16, 64, 256), "rate": (0.001, 0.01)}
TASKS = math.prod(map(len, GRID.values()))
SHARE = 0.4
"""Two tasks fit on a card, with room to spare for a desktop."""
MOST_CARDS = 2
"""Few enough that some of the sweep must wait."""
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interruption:
    """Holds a signal until `check`, so that none lands while the pool is half started or half stopped."""

    def __init__(self) -> None:
        self.number = 0
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.note)

    def note(self, number: int, frame: object) -> None:
        self.number = number

    def check(self) -> None:
        if self.number:
            sys.exit(128 + self.number)

    def pause(self) -> None:
        time.sleep(0.05)
        self.check()


def command(*words: str) -> str:
    """The output of `hirsel WORDS`, run out of the reach of Ctrl-C."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "hirsel", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    if -done.returncode in SIGNALS:  # it was hit in the instant before it left our process group
        return command(*words)
    if done.returncode:
        sys.exit(done.stderr.rstrip() or f"`hirsel {words[0]}` ended with status {done.returncode}")
    return done.stdout


@contextlib.contextmanager
def private_home() -> Iterator[Path]:
    """Hides the user's own pool and config from this process and its children."""
    with tempfile.TemporaryDirectory(prefix="hirsel-demo-") as folder:
        os.environ.pop("HIRSEL_POOL", None)
        os.environ.update(HIRSEL_HOME=f"{folder}/home", XDG_CONFIG_HOME=folder)
        yield Path(folder)


@contextlib.contextmanager
def running_pool(*options: str) -> Iterator[hirsel.Pool]:
    try:
        command("up", *options)
        with hirsel.connect(start=False) as pool:
            yield pool
    finally:
        command("down", "--force", "--grace", "0s")


def usable_cards() -> list[str]:
    """The UUIDs of the real cards that are healthy and have room for two shares."""
    with running_pool() as pool:
        cards = pool.status()["nodes"][0]["gpus"]
    return [
        card["uuid"]
        for card in cards
        if card["healthy"]
        and not card["mig_mode"]
        and card["foreign_bytes"] < (1 - 2 * SHARE) * card["memory_bytes"]
    ]


def choose_cards(folder: Path) -> list[str]:
    """Says which cards the pool will have, and returns the options of `hirsel up` for them."""
    if cards := usable_cards()[:MOST_CARDS]:
        print(f"Starting a throw-away pool on {len(cards)} of this machine's real GPUs.")
        config = folder / "node.toml"
        config.write_text(f"[node]\ncards = {json.dumps(cards)}\n")
        return ["--config", str(config)]
    print(f"No usable GPU here. Starting a throw-away pool on {MOST_CARDS} SIMULATED cards.")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it would hide simulated cards too
    return ["--simulate", f"t4:{MOST_CARDS}"]


def show(*commands: list[str]) -> None:
    """Prints each command with its output. All are run first, so that they show nearly one moment."""
    for words, text in [(words, command(*words)) for words in commands]:
        print(f"\n$ hirsel {' '.join(words)}\n{text}", end="")


def sweep(pool: hirsel.Pool, interruption: Interruption) -> int:
    options = ["--name", "digits", "--gpu", str(SHARE)]
    for name, values in GRID.items():
        options += ["--grid", f"{name}={','.join(map(str, values))}"]
    arguments = ["--hidden", "{hidden}", "--rate", "{rate}"]
    print(f"Submitting one job of {TASKS} tasks that learn handwritten digits, each on {SHARE} of a card.")
    print("The pool leases each its share of a card, but scikit-learn computes on the CPU.")
    print("train_torch.py, beside this demo, is the version that computes on the card.")
    print("\n$ hirsel submit", *options, "python train.py", *arguments)
    job = pool.job(command("submit", *options, sys.executable, str(TRAIN), *arguments).strip())
    while job.show().state == "queued":
        interruption.pause()
    show(["jobs", "digits"], ["status"])

    while job.show().state in ("queued", "running"):
        interruption.pause()
    interruption.check()
    if (ended := job.show()).state != "succeeded":
        print(f"\nThe sweep {ended.state}: {ended.reason}", file=sys.stderr)
        for task in job.tasks("failed")[:1]:
            print(task.last_lines, file=sys.stderr)
        return 1
    show(["results", "digits", "--sort", "accuracy", "--descending"])
    best = job.results("accuracy", descending=True)[0]
    parameters = " ".join(f"{name}={value}" for name, value in best["parameters"].items())
    print(f"\nBest: {parameters}, with {best['values']['accuracy']:.1%} of the held-out digits right.")
    return 0


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    interruption = Interruption()
    with private_home() as folder:
        options = choose_cards(folder)
        interruption.check()
        # With a CPU for every task, it is the cards that they wait for.
        with running_pool("--name", "demo", "--cpus", str(TASKS), *options) as pool:
            interruption.check()
            status = sweep(pool, interruption)
    print("The pool is down, and its folder is deleted.")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except hirsel.HirselError as error:
        sys.exit(f"hirsel: {error}")
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # an orderly exit would try to flush again
