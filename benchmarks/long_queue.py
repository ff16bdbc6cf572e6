"""What a long queue costs, in the scheduler and through the API of a real pool."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from pathlib import Path

from bench import compare, interleave, main, milliseconds, size, within
from pools import client, fresh_home, hirsel
from stores import copy_last_job

from hirsel.devices.simulated.cards import new_card
from hirsel.model.gpus.cards import Survey
from hirsel.model.jobs.options import build_spec
from hirsel.model.messages import Ended, Hello, Reading, Start, Started
from hirsel.model.records import Exit, NodeInfo
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events

SHORT, LONG, EACH_ROUND = size((1_000, 100_000, 60), (100, 1_000, 10))
SHAPES = [{"gpu": gpu, "time": limit} for gpu in (1, 2, "10GB", 0.5) for limit in ("1h", "8h")]


class Core:
    """The scheduler alone, with four nodes of eight cards, whose queue is kept at one length."""

    def __init__(self, length: int) -> None:
        self.pool, self.dice, self.now, self.jobs = SchedulerCore(), random.Random(0), 0.0, 0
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


def _race(measure: str, long: Callable[[], object], short: Callable[[], object]) -> None:
    def mean(action: Callable[[], object]) -> float:
        return milliseconds(lambda: [action() for _ in range(EACH_ROUND)]) / EACH_ROUND

    ours, theirs = interleave(5, lambda: mean(long), lambda: mean(short))
    compare(f"{measure}, with {LONG:,} queued", ours, f"With {SHORT:,}", theirs, " ms", within(2))


def scheduling() -> None:
    _race("Ending one job, submitting one and scheduling", Core(LONG).turn_over, Core(SHORT).turn_over)


def _queue(folder: Path, length: int) -> Callable[[], object]:
    """Start a pool whose one card is taken, and return how to queue one more job for it.

    The queue is one job that was really submitted, and copies of its rows (see `stores.py`).
    """
    hirsel("up", "--simulate", "t4", folder=folder)
    pool = client(folder)
    submit = functools.partial(pool.submit, ["sleep", "1d"], env={"PATH": "/usr/bin:/bin"}, gpu=1)
    submit(), submit()
    hirsel("down", "--keep-jobs", folder=folder)
    copy_last_job(folder, length)
    hirsel("up", "--simulate", "t4", folder=folder)
    assert pool.job(length).show().state == "queued"
    return submit


def submitting() -> None:
    with fresh_home() as long, fresh_home() as short:
        _race("One durable submission through the API", _queue(long, LONG), _queue(short, SHORT))


if __name__ == "__main__":
    main(scheduling, submitting)
