"""Replays sweeps on four 80 GB cards through the real scheduler, on a simulated clock.

It compares `--gpu auto` with shares chosen with hindsight, where each task asks for its own peak and the
allowance for its context, and with whole cards. No GPU is involved, so the tasks are a model:

- Alone, a task takes a log-normal time with a median of 10 minutes, of which the first 10 s use no GPU.
- It then holds a third of its peak. It reaches the peak within its first 2%, or, for one task in ten, at any
  time, as a first validation does. The node sends a reading every 2 s.
- Half the sweeps, by seed, have a framework's cap, at which a task dies at once. In the others the watchdog
  stops it. Either way all its work is lost.
- Alone, a task keeps 5% to 25% of a card's compute busy. Tasks that together want more than all of it slow
  down in proportion, and each further task on a card costs all of them another 2%.

That much compute fills a card at about seven tasks, so a share that is somewhat too large costs little. The
other sweeps therefore have compute to spare, which is the worst case: every unused byte delays them.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from bench import NO_TARGET, compare, main, row, size, spread, within
from msgspec.structs import replace

from hirsel.model.gpus.cards import Card, GpuProcess, Survey
from hirsel.model.gpus.memory_caps import allowance_bytes, cap_bytes
from hirsel.model.jobs.factors import factors_of
from hirsel.model.jobs.options import build_spec
from hirsel.model.jobs.spec import AutoShare
from hirsel.model.jobs.sweeps import parse_sweep
from hirsel.model.messages import Ended, Hello, Reading, Start, Started, Stop
from hirsel.model.records import Exit, NodeInfo
from hirsel.model.units import GIB, MIB
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events

TASKS, SEEDS, OTHER_SEEDS = size(200, 30), size(6, 2), size(2, 1)
CARD_BYTES, TOTAL_BYTES, CONTEXT_BYTES = 81_051 * MIB, 80 * GIB, 500 * MIB
STEP, START_UP, MEDIAN_SECONDS, CROWDING = 2.0, 10.0, 600.0, 0.02
OUT_OF_MEMORY = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB"


class Sweep(NamedTuple):
    gibibytes: Callable[[random.Random, int], float] = lambda dice, _: dice.uniform(3, 9)
    compute: tuple[float, float] = (0.05, 0.25)
    greedy: bool = False
    """Its framework takes all that its cap allows, whatever it needs."""
    grid: str = ""
    """The words of its `--grid`, if it is not a plain array."""


SPARE = (0.01, 0.05)
"""With so little compute for each task, memory alone decides how soon a sweep ends."""
_SLOW, _FAST = f"batch=1-5 seed=1-{TASKS // 5}", f"seed=1-{TASKS // 5} batch=1-5"
_TWO = f"depth=1-5 batch=1-2 augment=1-{TASKS // 10}"


def _rising(dice: random.Random, at: int) -> float:
    return (2, 3, 5, 9, 16)[5 * at // TASKS] * dice.uniform(0.97, 1.03)


def _falling(dice: random.Random, at: int) -> float:
    return _rising(dice, TASKS - 1 - at)


OTHERS = {
    "3 to 9 GiB at random": Sweep(),
    "3 to 9 GiB by the last parameter of a grid": Sweep(lambda _, at: 3 + 1.5 * (at % 5), grid=_FAST),
    "3 to 9 GiB by two parameters of a grid": Sweep(
        lambda _, at: (3 + 0.75 * (5 * at // TASKS)) * (1, 1.5)[10 * at // TASKS % 2], grid=_TWO
    ),
    "3 to 9 GiB at random, in a grid": Sweep(grid=_TWO),
    "every task takes 6 GiB": Sweep(lambda dice, _: 6),
    "every task takes 6 GiB, in a grid": Sweep(lambda dice, _: 6, grid=_TWO),
    "4 GiB, and one in 30 at random of 30 GiB": Sweep(lambda dice, _: 30 if dice.random() < 1 / 30 else 4),
    "4 GiB, and one in 4 at random of 20 GiB": Sweep(lambda dice, _: 20 if dice.random() < 1 / 4 else 4),
    "4 GiB, and 20 GiB for one value of five": Sweep(lambda _, at: 20 if at % 5 == 4 else 4, grid=_FAST),
    "a plain array that rises from 2 to 16 GiB": Sweep(_rising),
    "a grid that rises from 2 to 16 GiB": Sweep(_rising, grid=_SLOW),
    "a grid that falls from 16 to 2 GiB": Sweep(_falling, grid=_SLOW),
    "log-normal sizes about 5 GiB": Sweep(lambda dice, _: min(60, dice.lognormvariate(math.log(5), 0.5))),
    "3 to 9 GiB at random, by a framework that takes its whole cap": Sweep(greedy=True),
}


class Task(NamedTuple):
    peak: int
    seconds: float
    peaks_at: float
    compute: float


@dataclass
class Running:
    task: Task
    card: str
    cap: int | None
    done: float = -START_UP


def tasks_of(sweep: Sweep, seed: int) -> list[Task]:
    dice, tasks = random.Random(seed), []
    for at in range(TASKS):
        peak, seconds = (
            int(sweep.gibibytes(dice, at) * GIB),
            dice.lognormvariate(math.log(MEDIAN_SECONDS), 0.4),
        )
        part = dice.uniform(0, 1 if dice.random() < 0.1 else 0.02)
        tasks.append(
            Task(peak, seconds - START_UP, (seconds - START_UP) * part, dice.uniform(*sweep.compute))
        )
    return tasks


class Replay:
    """One node, whose keeper and driver are the model."""

    def __init__(self, sweep: Sweep, seed: int, gpu: str) -> None:
        self.tasks, self.greedy, self.capped = (
            tasks_of(sweep, seed),
            sweep.greedy,
            sweep.greedy or seed % 2 == 0,
        )
        grid = parse_sweep(sweep.grid.encode().split(), None).sweep
        self.auto = AutoShare("train.py", factors=factors_of(grid, TASKS, bytes))
        self.pool, self.now = SchedulerCore(), 0.0
        self.running: dict[int, Running] = {}
        self.repeated: set[int] = set()
        self.cards = [
            Card(uuid=f"GPU-{at}", index=at, model="A100", memory_bytes=CARD_BYTES, total_bytes=TOTAL_BYTES)
            for at in range(4)
        ]
        info = NodeInfo(id="node", name="node", millicpus=128_000, memory_bytes=1024 * GIB)
        self.tell(events.Joined(Hello(info=info, reading=self.reading(), keeper="k", tickets=[], reports=[])))
        if gpu == "hindsight":
            for at, task in enumerate(self.tasks):
                share = math.ceil((task.peak - CONTEXT_BYTES + allowance_bytes(TOTAL_BYTES)) / MIB)
                self.submit(at + 1, gpu=f"{share}MB", array=f"{at}-{at}")
        else:
            self.submit(1, gpu=gpu, array=f"0-{TASKS - 1}")
        while self.pool.state.jobs:
            self.step()
        assert set(+self.pool.state.totals.jobs) == {"succeeded"}, "a task has failed"

    def submit(self, job: int, **options: str) -> None:
        self.tell(events.Submitted(job, "user", build_spec(options, "train.py"), auto=self.auto))

    def tell(self, event: events.Event) -> None:
        reports: list[Started | Ended] = []
        for _, order in self.pool.handle(event, self.now):
            if isinstance(order, Start):
                (task,), (lease,) = order.tasks, order.places[0].leases
                cap = cap_bytes(lease.memory_bytes, TOTAL_BYTES) + CONTEXT_BYTES
                capped = self.capped and lease.kind == "share"
                self.running[task.ticket] = Running(
                    self.tasks[task.index], lease.uuid, cap if capped else None
                )
                self.repeated |= {task.index} if task.attempt > 1 else set()
                reports.append(Started(task.ticket, 0, task.ticket, self.now))
            elif isinstance(order, Stop) and order.ticket in self.running:
                reports.append(self.end(order.ticket, code=143, halt=order.halt))
        self.pool.take_changes()
        if reports:
            self.tell(events.Reported("node", reports))

    def end(self, ticket: int, **fields: object) -> Ended:
        del self.running[ticket]
        return Ended(ticket, 0, Exit(at=self.now, **fields))

    def reading(self) -> Reading:
        cards = []
        for card in self.cards:
            on_it = {ticket: each for ticket, each in self.running.items() if each.card == card.uuid}
            processes = tuple(
                GpuProcess(pid=ticket, memory_bytes=self.used_by(each), user="user", ticket=ticket, rank=0)
                for ticket, each in on_it.items()
                if each.done >= 0
            )
            cards.append(
                replace(card, processes=processes, used_bytes=sum(x.memory_bytes for x in processes))
            )
        return Reading(Survey(tuple(cards)))

    def used_by(self, each: Running) -> int:
        if self.greedy and each.cap:
            return each.cap
        return each.task.peak if each.done >= each.task.peaks_at else each.task.peak // 3

    def step(self) -> None:
        self.now += STEP
        for card in self.cards:
            busy = [each for each in self.running.values() if each.card == card.uuid and each.done >= 0]
            slowdown = max(1, sum(each.task.compute for each in busy)) * (1 + CROWDING * (len(busy) - 1))
            for each in busy:
                each.done += STEP / slowdown
        ends = []
        for ticket, each in list(self.running.items()):
            if each.done < 0:
                each.done += STEP
            elif each.cap and each.task.peak > each.cap and each.done >= each.task.peaks_at:
                ends.append(self.end(ticket, code=1, last_lines=OUT_OF_MEMORY))
            elif each.done >= each.task.seconds:
                ends.append(self.end(ticket, code=0))
        self.tell(events.Reported("node", [*ends, self.reading()]))


def minutes(replays: list[Replay]) -> list[float]:
    return [each.now / 60 for each in replays]


def run_twice(replays: list[Replay]) -> list[float]:
    return [100 * len(each.repeated) / TASKS for each in replays]


def sweep() -> None:
    auto, hindsight = ([Replay(Sweep(), seed, gpu) for seed in range(SEEDS)] for gpu in ("auto", "hindsight"))
    whole = [Replay(Sweep(), 0, "1")]
    measure = f"A modelled sweep of {TASKS} tasks of 3 to 9 GiB with `--gpu auto`"
    compare(measure, minutes(auto), "shares chosen with hindsight", minutes(hindsight), " min", within(1.25))
    compare(measure, minutes(auto[:1]), "whole cards, first seed", minutes(whole), " min", NO_TARGET)
    twice = run_twice(auto)
    row(
        "Tasks that ran twice in a modelled sweep of 3 to 9 GiB with `--gpu auto`",
        spread(twice, "%"),
        "",
        "",
        "at most 5%",
        max(twice) <= 5,
    )


def other_sweeps() -> None:
    for name, sizes in OTHERS.items():
        other = sizes._replace(compute=SPARE)
        auto, hindsight = (
            [Replay(other, seed, gpu) for seed in range(OTHER_SEEDS)] for gpu in ("auto", "hindsight")
        )
        twice = median(run_twice(auto))
        measure = (
            f"A modelled `--gpu auto` sweep with compute to spare ({name}); {twice:.1f}% of tasks run twice"
        )
        compare(measure, minutes(auto), "hindsight", minutes(hindsight), " min", NO_TARGET)


if __name__ == "__main__":
    main(sweep, other_sweeps)
