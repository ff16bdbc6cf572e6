"""helped.py HELPER: loops until it is stopped, and needs a helper process for each step and for its save."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from hirsel.checkpoint import Checkpointer


def echo(connection):
    while True:
        connection.send(connection.recv())


if sys.argv[1] == "loader":
    import torch

    batches = iter(torch.utils.data.DataLoader(range(10**7), num_workers=2))
    ask = batches.__next__
else:  # no daemon, so the program cannot exit before it
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=echo, args=(theirs,)).start()
    theirs.close()

    def ask():
        ours.send(1)
        ours.recv()


class Helped:
    def state_dict(self):
        for _ in range(10):  # more than a loader has fetched ahead
            time.sleep(0.02)
            ask()
        if step >= 3:  # before that, the state is only being checked
            print("saving", flush=True)
        return {}

    def load_state_dict(self, state):
        pass


step = 0
with Checkpointer({"helped": Helped()}, every=None, comm=False) as checkpoints:
    for step in checkpoints.steps(10**6):
        ask()
        if step == 3:
            Path(f"going-{os.environ.get('RANK', 0)}").touch()
        time.sleep(0.02)
