"""job.py RECORD NAME KIND STEPS: every job of the soak. A rank that runs at all says so in the record."""

import hashlib
import json
import os
import pwd
import signal
import sys
import threading
import time

record, name, kind, steps = *sys.argv[1:4], int(sys.argv[4])
STEP, PATIENCE, CELLS = 0.1, 30, 8192
env, who = os.environ, os.urandom(6).hex()
rank, ranks = int(env.get("RANK", 0)), int(env.get("WORLD_SIZE", 1))
ticket = env["HIRSEL_CHECKPOINT_ACCESS"].partition(":")[0]  # after a restore, a number may come twice
attempt = f"{env['HIRSEL_JOB_ID']}#{env['HIRSEL_ATTEMPT']}/{ticket}"
if kind == "steps":  # its script runs one step after another until one succeeds
    rank, ranks = int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"])
    attempt += f".{env['SLURM_STEP_ID']}"
elif kind == "exec":  # it is one more process of the attempt, and holds nothing of its own
    who = rank = sys.argv[5]
    env["HIRSEL_GPU_UUIDS"] = env["HIRSEL_GPU_MEMORY"] = ""
uuids = [uuid for uuid in env["HIRSEL_GPU_UUIDS"].split(",") if uuid]
file = os.open(record, os.O_WRONLY | os.O_APPEND)


def say(did, **facts):
    os.write(file, json.dumps({"who": who, "did": did, **facts}).encode() + b"\n")


def beat():
    while True:
        time.sleep(STEP)
        for uuid in uuids:
            if uuid.startswith("MIG-"):
                with open(f"{env['SOAK_MACHINES']}/{env['HIRSEL_NODE']}/fake-nvml/state.mig") as instances:
                    if uuid not in instances.read():
                        say("missed", device=uuid)
        say("ran")


def idle():
    for _ in range(steps):
        time.sleep(STEP)


def lasting():
    """It is there to be cut off. Its time counts from its submission, or it might never get through."""
    until = float(env["SOAK_SUBMITTED_AT"]) + steps * STEP
    while time.monotonic() < until and not os.path.exists(f"{env['SOAK_MACHINES']}/calm"):
        time.sleep(STEP)


def stubborn():
    """It outlasts its grace time, and leaves a process behind in a session of its own."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.posix_spawnp("sleep", ["sleep", "86400"], env, setsid=True)
    idle()


def flood():
    """It writes 4 MB of numbered lines at full speed in every tenth step, and returns their count."""
    count, dots = 0, "." * 200
    for step in range(steps):
        if step % 10 == 0:
            sys.stdout.write("".join(f"{who} {number} {dots}\n" for number in range(count, count + 20_000)))
            count += 20_000
        time.sleep(STEP)
    sys.stdout.flush()
    return count


def snapshot():
    idle()
    with open("fixed", "rb") as fixed, open("edited", "rb") as edited:
        return hashlib.sha256(fixed.read() + edited.read()).hexdigest()


def command():
    """It is run by `exec`, and says what it read and wrote."""
    given, written = sys.stdin.buffer.read(), hashlib.sha256()
    for _ in range(steps):
        sys.stdout.buffer.write(data := os.urandom(20_000))
        sys.stdout.flush()
        written.update(data)
        time.sleep(STEP)
    say("left", input=hashlib.sha256(given).hexdigest(), output=written.hexdigest())
    sys.exit()


def trainer():
    sys.path.append(os.path.dirname(__file__))
    import training

    from hirsel.checkpoint import resumable

    return training.train(
        kind, steps, STEP, lambda trainer: resumable(trainer, every=8, keep=4, timeout=PATIENCE)
    )


def total_of(world, mine):
    """Waits without spinning, as a peer may be frozen for a long time."""
    import array

    part, total, deadline = array.array("q", [mine]), array.array("q", [0]), time.monotonic() + PATIENCE
    request = world.Iallreduce(part, total)
    while not request.Test():
        if time.monotonic() > deadline:
            os._exit(3)
        time.sleep(0.01)
    return total[0]


def mpi():
    from mpi4py import MPI

    say("joined")
    for _ in range(steps):
        time.sleep(STEP)
        assert total_of(MPI.COMM_WORLD, rank) == sum(range(ranks))


def checkpointing():
    """Every bit of every step counts towards the result, whatever the number of ranks."""
    import numpy as np

    from hirsel.checkpoint import Checkpointer, CheckpointError, Sharded

    if kind == "checkpointing-mpi":
        from mpi4py import MPI  # noqa: F401

        say("joined")
    first, end = CELLS * rank // ranks, CELLS * (rank + 1) // ranks
    cells = np.arange(first, end, dtype=np.uint64)
    state = {"cells": Sharded(cells, (CELLS,), (first,))}
    try:
        with Checkpointer(state, every=8, keep=4, timeout=PATIENCE) as checkpoints:
            if resumed := checkpoints.maybe_resume():
                say("resumed", step=resumed.step, past_damage=bool(resumed.skipped or resumed.repaired))
            for step in checkpoints.steps(steps):
                time.sleep(STEP)
                cells *= np.uint64(3)
                cells += np.uint64(step)
    except CheckpointError as error:
        say("failed", error=f"{type(error).__name__}: {error}")
        time.sleep(2)  # its only copy may be away, and the next attempt starts at once
        os._exit(4)
    return int(cells.sum())


say(
    "began",
    job=f"{name}.{env['HIRSEL_ARRAY_INDEX']}" if "HIRSEL_ARRAY_INDEX" in env else name,
    attempt=attempt,
    user=pwd.getpwuid(os.getuid()).pw_name,
    rank=rank,
    ranks=ranks,
    slices=dict(zip(uuids, map(int, filter(None, env["HIRSEL_GPU_MEMORY"].split(","))), strict=True)),
    node=env["HIRSEL_NODE"],
    mark=int(env["HIRSEL_MARK"]),
    at=time.time(),
)
threading.Thread(target=beat, daemon=True).start()
work = {each.__name__: each for each in (lasting, stubborn, mpi, checkpointing, flood, snapshot)}
work |= {"exec": command, "lightning": trainer, "huggingface": trainer}
say("finished", result=work.get(kind.removesuffix("-mpi"), idle)())
