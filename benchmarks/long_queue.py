"""What a long queue costs, in the scheduler and through the API of a real pool."""

from __future__ import annotations

import random
import statistics
import time

from bench import chosen, fresh_home, hirsel, row

import hirsel as api
from hirsel.devices.simulated.cards import new_card
from hirsel.model.cards import Survey
from hirsel.model.messages import Ended, Hello, Reading, Start, Started
from hirsel.model.options import build_spec
from hirsel.model.records import Exit, NodeInfo
from hirsel.scheduling import events
from hirsel.scheduling.pool import Pool

SHORT, LONG, MEASURED = 1_000, 100_000, 1_000
SHAPES = [{"gpu": gpu, "time": limit} for gpu in (1, 2, "10GB", 0.5) for limit in ("1h", "8h")]


class Core:
    """The scheduler alone, with four nodes of eight cards, whose queue is kept at one length."""

    def __init__(self, length: int) -> None:
        self.pool, self.dice, self.now, self.jobs = Pool(), random.Random(0), 0.0, 0
        self.running: list[tuple[str, int]] = []
        for name in "abcd":
            cards = tuple(new_card("a100-80gb", "", at, name) for at in range(8))
            info = NodeInfo(id=name, name=name, millicpus=64_000, memory_bytes=0)
            self.tell(
                events.Joined(
                    Hello(info=info, reading=Reading(Survey(cards)), keeper="", tickets=[], reports=[])
                )
            )
        self.tell(events.Paused("filling"))
        for _ in range(length):
            self.submit()
        self.tell(events.Paused(None))

    def tell(self, event: events.Event) -> None:
        for node, order in self.pool.handle(event, self.now):
            if isinstance(order, Start):
                self.running.append((node, ticket := order.tasks[0].ticket))
                self.pool.handle(events.Reported(node, [Started(ticket, 0, 1, self.now)]), self.now)
        self.pool.take_changes()

    def submit(self) -> None:
        self.jobs += 1
        spec = build_spec(self.dice.choice(SHAPES), "job")
        self.tell(events.Submitted(self.jobs, f"user{self.dice.randrange(5)}", spec))

    def turn_over(self) -> None:
        self.now += 30
        node, ticket = self.running.pop(0)
        self.tell(events.Reported(node, [Ended(ticket, 0, Exit(at=self.now, code=0))]))
        self.submit()


def scheduling() -> None:
    cores, times = [Core(SHORT), Core(LONG)], [[], []]
    for _ in range(MEASURED):
        for core, taken in zip(cores, times, strict=True):
            began = time.perf_counter()
            core.turn_over()
            taken.append((time.perf_counter() - began) * 1000)
    report("Ending one job, submitting one and scheduling", *map(statistics.mean, times))


def submitting() -> None:
    with fresh_home():
        hirsel("up", "--simulate", "t4")
        with api.connect() as pool:

            def submit(count: int) -> float:
                began = time.perf_counter()
                for _ in range(count):
                    pool.submit(["sleep", "1d"], env={"PATH": "/usr/bin:/bin"}, gpu=1)
                return (time.perf_counter() - began) * 1000 / count

            submit(SHORT - MEASURED // 2)
            short = submit(MEASURED)
            submit(LONG - SHORT - MEASURED)
            report("One durable submission through the API", short, submit(MEASURED))


def report(measure: str, short: float, long: float) -> None:
    ours = f"{long:.2f} ms with {LONG:,} queued ({long / short:.2f}x)"
    row(measure, ours, f"With {SHORT:,}: {short:.2f} ms", "Within 2x", long <= 2 * short)


if __name__ == "__main__":
    for benchmark in chosen(scheduling, submitting):
        benchmark()
