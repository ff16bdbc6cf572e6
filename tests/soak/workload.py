"""The pool's users: one keeps jobs of every kind in it, and others take leases and give them back."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from pathlib import Path

from hirsel.model.errors import HirselError
from rigs.pools import PYTHON

PROGRAM = Path(__file__).with_name("programs") / "job.py"
PROFILES = ("1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb", "4g.20gb")
VGPU_TYPES = ("nvidia-358", "nvidia-358", "nvidia-359")
AT_ONCE = {
    "serial": 3,
    "stubborn": 1,
    "mig": 3,
    "array": 1,
    "gang": 2,
    "lasting": 1,
    "mpi": 2,
    "checkpointing": 1,
    "checkpointing-mpi": 1,
}
_ARRAY = range(6)
_BURST = 40


def _draw(kind, dice):
    """A job's steps, of a tenth of a second each, and its options. Some outlast `requeue_after`."""
    steps, choice = dice.choice((5, 20, 50, 150)), dice.choice
    shape = choice(({"ranks": 2, "nodes": 2}, {"ranks": "1:3", "gpu": "30GB"}))
    return {
        "serial": (steps, {"gpu": choice(("30GB", "30GB", "1"))}),
        "stubborn": (steps, {}),
        "mig": (steps, {"gpu": choice(PROFILES)}),
        "array": (choice((0, 10)), {"array": _ARRAY, "max_parallel": 2}),
        "gang": (steps, {"ranks": 3, "nodes": choice((2, 3)), "gpu": choice((None, "1g.5gb"))}),
        "lasting": (600, {"each_node": True}),
        "mpi": (choice((5, 30)), {"mpi": True, "ranks": 3, "nodes": choice((2, 3))}),
        "checkpointing": (choice((60, 100)), {}),
        "checkpointing-mpi": (choice((60, 100)), {"mpi": True, "own_dvm": choice((False, True))} | shape),
    }[kind]


class Workload:
    def __init__(self, bed, record, seed):
        self._bed, self._record, self._seed = bed, record, seed
        self.accepted, self.errors = {}, []
        self._numbers, self._stopping = itertools.count(1), threading.Event()
        self._threads = []

    def submit(self, pool, kind, steps, **options):
        name, light = f"{kind}-{next(self._numbers)}", "mpi" not in kind and "checkpointing" not in kind
        env = self._env() | {"SOAK_MACHINES": self._bed.folder, "SOAK_SUBMITTED_AT": time.monotonic()}
        env |= {"OMPI_MCA_mpi_yield_when_idle": "1"}
        command = [PYTHON, "-IS" if light else "-P", PROGRAM, self._record.path, name, kind, steps]
        job = pool.submit(command, cwd="/", env=env, name=name, retries=1000, grace=2, **options)
        for task in [f"{name}.{index}" for index in options.get("array", ())] or [name]:
            self.accepted[task] = kind, steps
        return job

    def _submit_burst(self, pool, dice):
        """They are alike, so that they follow one another on a place. A few are not as short as they seem."""
        options = {"name": "short-jobs", "retries": 1000, "on": dice.choice(list(self._bed.machines))}
        options |= dice.choice(({"cpus": 4}, {"gpu": "8GB"}))
        for _ in range(_BURST):
            name, seconds = f"short-{next(self._numbers)}", 0.5 if dice.random() < 0.03 else 0
            command = ["sh", PROGRAM.with_name("short.sh"), self._record.path, name, seconds]
            pool.submit(command, cwd="/", env=self._env(), **options)
            self.accepted[name] = "short", 0

    def _env(self):
        home = self._bed.machines["a"].home
        return {key: value for key, value in home.env.items() if value and key != "HIRSEL_HOME"}

    def one_of_each(self, pool):
        dice = random.Random(self._seed)
        return [self.submit(pool, kind, 2, **_draw(kind, dice)[1]) for kind in AT_ONCE]

    def whole_cards(self, pool):
        """These run only if every slice has come back."""
        cards = itertools.product(self._bed.machines, ("1", "7g.40gb"))
        return [self.submit(pool, "serial", 0, on=node, gpu=gpu) for node, gpu in cards]

    def start(self):
        users = [
            (self._keep_submitting, None),
            *((self._keep_leasing, x) for x in (PROFILES, *[VGPU_TYPES] * 2)),
        ]
        for number, (work, choices) in enumerate(users):
            dice = random.Random(f"{self._seed} {number}")
            self._threads.append(
                threading.Thread(target=self._as_user, args=(work, dice, choices), daemon=True)
            )
            self._threads[-1].start()

    def stop(self):
        self._stopping.set()
        (self._bed.folder / "calm").touch()

    @property
    def busy(self):
        return any(thread.is_alive() for thread in self._threads)

    def _as_user(self, work, dice, choices):
        try:
            with self._bed.api() as pool:
                while not self._stopping.wait(0.5):
                    with contextlib.suppress(HirselError):
                        work(pool, dice, choices)
        except Exception as error:
            self.errors.append(error)

    def _keep_submitting(self, pool, dice, _):
        unfinished = Counter(job.name.rpartition("-")[0] for job in pool.jobs())
        for kind, wanted in AT_ONCE.items():
            if unfinished[kind] < wanted and not self._stopping.is_set():
                steps, options = _draw(kind, dice)
                self.submit(pool, kind, steps, **options)
        if not unfinished["short"] and dice.random() < 0.05:
            self._submit_burst(pool, dice)

    def _keep_leasing(self, pool, dice, offerings):
        token = f"lease-{next(self._numbers)}"
        try:
            self._hold(pool.lease(dice.choice(offerings), token=token), token, dice.choice((2, 10, 30)))
        finally:
            self._give_back(pool, token)

    def _hold(self, lease, token, looks):
        machine, (gpu,) = self._bed.machines[lease["node"]], lease["gpus"]
        device = gpu["pci_address"] or gpu["uuid"]
        self._record.say(token, "began", job=token, attempt=lease["id"], slices={device: gpu["memory_bytes"]})
        for _ in range(looks):
            self._record.say(token, "ran" if device in machine.devices() else "missed", device=device)
            self._stopping.wait(0.2)

    def _give_back(self, pool, token):
        """A request that met an error may have been granted all the same."""
        while True:
            with contextlib.suppress(HirselError):
                if not (ours := [each for each in pool.leases() if each["token"] == token]):
                    return
                pool.release(ours[0]["id"])
            if self._bed.closed.wait(0.5):
                return
