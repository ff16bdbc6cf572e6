"""with_faults.py SCRIPT ARGS: runs a training script, whose rank 0 brings on a fault in its first attempts.

In the first it waits to be preempted. In the second it is killed, after a save by the clock.
With the argument `unbroken` it has no faults.
"""

import gc
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

steps = 0


def wait_for_sigterm():
    came = []
    handler = signal.signal(signal.SIGTERM, lambda *_: came.append(True))
    Path("waiting").touch()
    while not came:
        time.sleep(0.05)
    signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)


def die_after_a_save():
    for thread in threading.enumerate():
        if thread.name == "hirsel-save":
            thread.join()
    if list(Path(os.environ["HIRSEL_CHECKPOINT_DIR"]).glob("*-attempt-2-*")):
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)  # a slow step, so that a save falls due before the training ends


def after_step(*_):
    global steps
    steps += 1
    if os.environ["HIRSEL_ATTEMPT"] == "1" and steps == 2:
        wait_for_sigterm()
    elif os.environ["HIRSEL_ATTEMPT"] == "2":
        die_after_a_save()


gc.disable()  # collections are a good part of the frameworks' imports
if os.environ["RANK"] == "0" and "unbroken" not in sys.argv:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(after_step)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
gc.freeze()
