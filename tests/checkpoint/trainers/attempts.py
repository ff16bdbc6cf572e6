"""Runs a training function again and again in forked ranks, so that its framework is imported only once.

A training takes `wrap`, which it calls on its trainer, and returns what must come out the same.
"""

import contextlib
import gc
import hashlib
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hirsel.checkpoint import resumable

CASES = {}
PATIENCE = 120


def case(function):
    CASES[function.__name__] = function
    return function


def weights(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


@dataclass
class Attempt:
    statuses: list
    output: str
    result: object
    steps: int
    """The optimizer steps that rank 0 took."""

    @property
    def warnings(self):
        """All but the reports of a stop, and of a save that a kill cut short."""
        said = [line.partition("hirsel: ")[2] for line in self.output.splitlines() if "hirsel: " in line]
        return [each for each in said if not re.search("on SIGTERM|never finished|^resumed from", each)]


def attempt(training, ranks=1, fault=None, stock=False, **options):
    """A `fault` is a signal, and the optimizer step of this attempt in which the last rank gets it."""
    scratch = Path(tempfile.mkdtemp(dir="."))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(rank):
        log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        os.environ["HIRSEL_CHECKPOINT_DIR"] = os.path.abspath("checkpoints")
        if ranks > 1:
            given = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            given |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
            given |= {"ACCELERATE_USE_CPU": "true", "PL_TRAINER_DEVICES": ranks}
            os.environ.update({name: str(value) for name, value in given.items()})
        steps = []

        def count(*_):
            steps.append(None)
            if rank == 0:
                (scratch / "steps").write_text(str(len(steps)))
            if fault and rank == ranks - 1 and len(steps) == fault[1]:
                signal.raise_signal(fault[0])

        register_optimizer_step_post_hook(count)
        result = training((lambda trainer: trainer) if stock else lambda it: resumable(it, **options))
        if rank == 0:
            (scratch / "result").write_text(json.dumps(result))

    children = [multiprocessing.get_context("fork").Process(target=run, args=(n,)) for n in range(ranks)]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE)
        child.kill()
        child.join()

    def read(name, otherwise):
        return json.loads(path.read_text() or "0") if (path := scratch / name).exists() else otherwise

    statuses = [child.exitcode for child in children]
    return Attempt(statuses, (scratch / "log").read_text(), read("result", None), read("steps", 0))


def finished(training, ranks=1, **options):
    done = attempt(training, ranks, **options)
    assert done.statuses == [0] * ranks, f"{done.statuses}\n{done.output}"
    return done


def stopped(training, steps, ranks=1, **options):
    """With several ranks, a save at each step makes them vote at each."""
    done = attempt(training, ranks, (signal.SIGTERM, steps), **{"every": 1} if ranks > 1 else {}, **options)
    assert done.statuses == [143] * ranks and done.steps == steps, f"{done.statuses}\n{done.output}"
    return done


def unbroken(training, ranks=1):
    """The run of the script without its added line, in a folder of its own."""
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):
        return finished(training, ranks, stock=True)


def resumes_exactly(training, *stops, ranks=1, **options):
    """It is stopped after each of these numbers of further steps, repeats none, and warns of nothing."""
    expected = unbroken(training, ranks)
    attempts = [stopped(training, steps, ranks, **options) for steps in stops]
    last = finished(training, ranks, **options)
    assert last.result == expected.result, f"{last.result}\nis not\n{expected.result}\n{last.output}"
    assert sum(stops) + last.steps == expected.steps
    warned = [each for done in (*attempts, last) for each in done.warnings]
    assert not warned, warned
    return last


def main(names):
    """Run the named cases or all, each in a new folder within the current one."""
    torch.set_num_threads(1)
    gc.freeze()  # or each fork's collections go through the whole framework
    failures = 0
    for name in names or CASES:
        os.mkdir(name)
        try:
            with contextlib.chdir(name):
                CASES[name]()
            print("passed", name, flush=True)
        except Exception:
            print("FAILED", name, traceback.format_exc(), flush=True)
            failures += 1
    sys.exit(failures > 0)
