"""The pool's users: one thread keeps jobs of every kind in it, and others do what `actions` has."""

import contextlib
import hashlib
import itertools
import random
import shlex
import subprocess
import threading
import time
from collections import Counter
from functools import partial

from soak import actions
from soak.judge import TRAINERS, Accepted

from hirsel.model.errors import HirselError
from rigs.pools import HIRSEL, PYTHON, eventually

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
    "flood": 1,
    "snapshot": 1,
    "steps": 1,
    "lightning": 1,
    "huggingface": 1,
}
WORK = (*AT_ONCE, "exec", "booking")
BASIC_WORK = WORK[: WORK.index("flood")]
TRAINING_STEPS = 100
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
        "flood": (choice((11, 41)), {}),
        "snapshot": (choice((20, 50)), {}),
        "steps": (choice((20, 50, 150)), {}),
        **dict.fromkeys(TRAINERS, (TRAINING_STEPS, {})),
    }[kind]


class Workload:
    """`work` is a part of `WORK`. Very short jobs and leases are always there."""

    def __init__(self, bed, record, seed, work):
        self.bed, self.record, self._seed, self._work = bed, record, seed, work
        self._kinds = [kind for kind in AT_ONCE if kind in work]
        self.accepted, self.errors = {}, []
        self.numbers, self.stopping = itertools.count(1), threading.Event()
        self._threads = []

    def command(self, name, kind, steps):
        light = "mpi" not in kind and "checkpointing" not in kind and kind not in TRAINERS
        program = self.bed.programs / "job.py"
        return [PYTHON, "-IS" if light else "-P", *map(str, (program, self.record.path, name, kind, steps))]

    def submit(self, user, kind, steps, **options):
        """Returns the job's name."""
        name, code = f"{kind}-{next(self.numbers)}", None
        command, home = self.command(name, kind, steps), self.bed.users[user]
        env = {"SOAK_MACHINES": str(self.bed.folder), "SOAK_SUBMITTED_AT": str(time.monotonic())}
        env |= {"OMPI_MCA_mpi_yield_when_idle": "1"}
        if kind == "snapshot":
            project, code = _edit_project(home.folder / "project", name)
            words = "submit", "--snapshot", "--name", name, "--retries", 1000, "--grace", "2s", "--", *command
            id = _id_from(home, *words, cwd=project, env=env)
            (project / "edited").write_text("the user has gone on working")
        elif kind == "steps":
            step = shlex.join([HIRSEL, "slurm", "srun", "--kill-on-bad-exit", *command])
            words = "slurm", "sbatch", "--parsable", "-J", name, "-N2", "-n3", "-o", "/dev/stdout"
            id = _id_from(home, *words, "--wrap", f"until {step}; do sleep 2; done", env=env)
        else:
            with self.bed.api(user) as pool:
                options |= {"cwd": home.folder, "env": self._env(user) | env, "name": name}
                id = pool.submit(command, retries=1000, grace=2, **options).id
        for task in [f"{name}.{index}" for index in options.get("array", ())] or [name]:
            self.accepted[task] = Accepted(kind, steps, int(id), user, code)
        return name

    def _submit_burst(self, user, dice):
        """They are alike, so that they follow one another on a place. A few are not as short as they seem."""
        options = {"name": "short-jobs", "retries": 1000, "on": dice.choice(list(self.bed.machines))}
        options |= dice.choice(({"cpus": 4}, {"gpu": "8GB"}))
        with self.bed.api(user) as pool:
            for _ in range(_BURST):
                name, seconds = f"short-{next(self.numbers)}", 0.5 if dice.random() < 0.03 else 0
                command = ["sh", self.bed.programs / "short.sh", self.record.path, name, seconds]
                job = pool.submit(command, cwd="/", env=self._env(user), **options)
                self.accepted[name] = Accepted("short", 0, int(job.id), user)

    def _env(self, user):
        return {key: value for key, value in self.bed.users[user].env.items() if value}

    def one_of_each(self):
        """But for the trainers, which cost much and are nothing new to the pool."""
        dice, users = random.Random(self._seed), itertools.cycle(self.bed.users)
        for kind in (kind for kind in self._kinds if kind not in TRAINERS):
            self.submit(next(users), kind, 2, **_draw(kind, dice)[1])
        for node in self.bed.machines if "flood" in self._kinds else ():  # a warm keeper has had full buffers
            self.submit(next(users), "flood", 11, on=node)

    def enter_each_node(self):
        """A warm pool has also carried the streams of `exec`."""
        dice, user = random.Random(self._seed), next(iter(self.bed.users))
        for node in self.bed.machines if "exec" in self._work else ():
            job = self.accepted[self.submit(user, "serial", 50, on=node)]
            with self.bed.api() as pool:
                eventually(lambda: pool.job(job.id).show().state != "queued")  # noqa: B023
                for _ in range(2):
                    with contextlib.suppress(HirselError):  # the job may have ended
                        actions.enter(self, pool, dice)

    def whole_cards(self):
        """These run only if every slice has come back."""
        for node, gpu in itertools.product(self.bed.machines, ("1", "7g.40gb")):
            self.submit(next(iter(self.bed.users)), "serial", 0, on=node, gpu=gpu)

    def start(self):
        works = [
            Workload._keep_submitting,
            *(partial(actions.lease, offerings=each) for each in (PROFILES, VGPU_TYPES, VGPU_TYPES)),
            *(
                work
                for name, work in (("exec", actions.enter), ("booking", actions.book))
                if name in self._work
            ),
        ]
        self._threads = [
            threading.Thread(
                target=self._repeat, args=(work, random.Random(f"{self._seed} {at}")), daemon=True
            )
            for at, work in enumerate(works)
        ]
        for thread in self._threads:
            thread.start()
        threading.Thread(target=actions.resume_after_restores, args=(self.bed,), daemon=True).start()

    def stop(self):
        self.stopping.set()
        (self.bed.folder / "calm").touch()

    @property
    def busy(self):
        return self.bed.restoring.is_set() or any(thread.is_alive() for thread in self._threads)

    def _repeat(self, work, dice):
        try:
            with self.bed.api() as pool:
                while not self.stopping.wait(0.5):
                    with contextlib.suppress(HirselError):
                        work(self, pool, dice)
        except Exception as error:
            self.errors.append(error)

    def _keep_submitting(self, pool, dice):
        unfinished = Counter(job.name.rpartition("-")[0] for job in pool.jobs())
        users = list(self.bed.users)
        for kind in dice.sample(self._kinds, len(self._kinds)):
            running = sum(unfinished[each] for each in (TRAINERS if kind in TRAINERS else [kind]))
            if running < AT_ONCE[kind] and not self.stopping.is_set():
                steps, options = _draw(kind, dice)
                self.submit(dice.choice(users), kind, steps, **options)
                unfinished[kind] += 1
        if not unfinished["short"] and dice.random() < 0.05:
            self._submit_burst(dice.choice(users), dice)


def _edit_project(folder, name):
    """One file is as in the last snapshot, so that a node may copy it from there, and the other is new."""
    folder.mkdir(exist_ok=True)
    contents = {"fixed": random.Random(0).randbytes(100_000), "edited": name.ljust(20).encode() * 1000}
    for file, data in contents.items():
        (folder / file).write_bytes(data)
    return folder, hashlib.sha256(b"".join(contents.values())).hexdigest()


def _id_from(home, *words, **options):
    """A command that fails has submitted nothing that the user knows of."""
    try:
        done = home.hirsel(*words, status=None, **options)
    except subprocess.TimeoutExpired as error:
        raise HirselError(str(error)) from None
    assert "Traceback" not in done.stderr, done.stderr
    if done.returncode:
        raise HirselError(done.stderr)
    return done.stdout.strip()
