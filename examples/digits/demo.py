"""Runs a sweep of training jobs on a throw-away pool, and leaves nothing behind."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import hirsel

TRAIN = Path(__file__).resolve().with_name("train.py")
SWEEP = list(itertools.product((8, 16, 64, 256), (0.001, 0.01)))
SHARE = 0.4
"""Two jobs fit on a card, with room to spare for a desktop."""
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


def submit(pool: hirsel.Pool, hidden: int, rate: float) -> hirsel.Job:
    words = [sys.executable, TRAIN, "--hidden", hidden, "--rate", rate]
    return pool.submit(words, gpu=SHARE, name=f"hidden{hidden}-rate{rate}")


def report(job: hirsel.Job) -> float | None:
    """Prints a row for a job that has ended, and returns the accuracy in its log."""
    info = job.show()
    found = re.search(r"^accuracy (\S+)$", job.logs(), re.MULTILINE) if info.state == "succeeded" else None
    if not found:
        print(f"{job.id:<4}{info.name:<21}{info.state}: {info.reason or 'it printed no accuracy'}")
        print(info.last_lines, file=sys.stderr)
        return None
    card, waited = info.ranks[0]["gpus"][0]["index"], info.started_at - info.submitted_at
    accuracy = float(found[1])
    print(f"{job.id:<4}{info.name:<21}{card:<6}{f'{waited:.1f}s':<8}{accuracy:.1%}")
    return accuracy


def sweep(pool: hirsel.Pool, interruption: Interruption) -> int:
    print(f"Submitting {len(SWEEP)} jobs that learn handwritten digits, each with --gpu {SHARE}.")
    print("The pool leases each its share of a card, but scikit-learn computes on the CPU.")
    print("train_torch.py, beside this demo, is the version that computes on the card.")
    jobs = [submit(pool, hidden, rate) for hidden, rate in SWEEP]
    while jobs[0].show().state == "queued":
        interruption.pause()
    views = {view: command(view) for view in ("jobs", "status")}
    for view, text in views.items():
        print(f"\n$ hirsel {view}\n{text}", end="")

    print(f"\n{'ID':<4}{'NAME':<21}{'CARD':<6}{'WAITED':<8}ACCURACY")
    accuracies = {}
    for job in jobs:
        interruption.check()
        while job.show().state in ("queued", "running"):
            interruption.pause()
        if (accuracy := report(job)) is not None:
            accuracies[job.show().name] = accuracy
    if failed := len(jobs) - len(accuracies):
        print(f"\n{failed} of {len(jobs)} jobs failed.", file=sys.stderr)
        return 1
    best = max(accuracies, key=accuracies.__getitem__)
    print(f"\nBest: {best}, with {accuracies[best]:.1%} of the held-out digits right.")
    return 0


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    interruption = Interruption()
    with private_home() as folder:
        options = choose_cards(folder)
        interruption.check()
        # With a CPU for every job, it is the cards that they wait for.
        with running_pool("--name", "demo", "--cpus", str(len(SWEEP)), *options) as pool:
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
