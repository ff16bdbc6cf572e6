"""counting.py PATH STEPS [FAULT RANK STEP]: advances a known state. PATH may hold {rank}."""

import os
import signal
import sys
import time

from checkpoint.folders import advance, is_at, state_at

from hirsel.checkpoint import Checkpointer
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.ranks.finding import find, place_in

if "torch" not in sys.modules:
    from mpi4py import MPI  # noqa: F401

rank, ranks = place_in(find(None))
path, total, fault, victim, when = [*sys.argv[1:], "", -1, -1][:5]


def die_after(stage):
    vote = Channel.vote

    def fatal(channel, doing, *values):
        if doing == stage:  # each stage ends in a vote
            os.kill(os.getpid(), signal.SIGKILL)
        return vote(channel, doing, *values)

    Channel.vote = fatal


def strike():
    if fault == "term":
        os.kill(os.getpid(), signal.SIGTERM)
    elif fault == "hang":
        time.sleep(600)
    else:
        die_after(fault)


state = state_at(0, rank, ranks)
options = {"every": None if fault == "term" else 1, "timeout": 5 if fault == "hang" else 60, "keep": 2}
with Checkpointer(state, path.format(rank=rank) or None, **options) as checkpoints:
    resumed = checkpoints.maybe_resume()
    assert is_at(state, resumed.step if resumed else 0, rank, ranks)
    os.write(1, f"rank {rank} starts from {resumed and resumed.step}\n".encode())
    for step in checkpoints.steps(int(total)):
        if step == int(when):
            checkpoints.wait()
            if rank == int(victim):
                strike()
        advance(state, step + 1, rank, ranks)
