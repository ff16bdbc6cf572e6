"""forking.py RANKS STORE PROGRAM ARGS: runs a program as gloo ranks, and exits with their highest status."""

import multiprocessing
import os
import runpy
import sys

import torch._dynamo  # noqa: F401 - optimizers import it, which takes seconds
import torch.distributed as dist

ranks, store = int(sys.argv[1]), sys.argv[2]
sys.argv = sys.argv[3:]


def run(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    runpy.run_path(sys.argv[0], run_name="__main__")


children = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
for child in children:
    child.start()
for child in children:
    child.join()
sys.exit(max(128 - child.exitcode if child.exitcode < 0 else child.exitcode for child in children))
