"""pausing.py STEP PROGRAM ARGS: runs a program, whose first attempt stands still once it has saved STEP."""

import os
import runpy
import sys
import time

from hirsel.checkpoint import Checkpointer

last, sys.argv, save = int(sys.argv[1]), sys.argv[2:], Checkpointer.save


def save_and_pause(checkpoints, step):
    save(checkpoints, step)
    if step == last and checkpoints.wait():
        print("paused")
        time.sleep(600)


if os.environ["HIRSEL_ATTEMPT"] == "1":
    Checkpointer.save = save_and_pause
runpy.run_path(sys.argv[0], run_name="__main__")
