"""alone.py STEPS ACT...: attempt N does the Nth act at its third step: crash, hang, term, or nothing."""

import os
import signal
import sys
import time

from checkpoint.folders import advance, is_at, state_at

from hirsel.checkpoint import Checkpointer

total, *acts = sys.argv[1:]
act = dict(enumerate(acts, 1)).get(int(os.environ["HIRSEL_ATTEMPT"]))
state = state_at(0)
with Checkpointer(state, every=1, keep=2) as checkpoints:
    first = resumed.step if (resumed := checkpoints.maybe_resume()) else 0
    assert is_at(state, first)
    print(f"from {first} on {os.environ['HIRSEL_NODE']}")
    for step in checkpoints.steps(int(total)):
        if step == first + 2 and checkpoints.wait():
            if act == "crash":
                os._exit(9)
            elif act == "hang":
                time.sleep(600)
            elif act == "term":
                os.kill(os.getpid(), signal.SIGTERM)
        advance(state, step + 1)
