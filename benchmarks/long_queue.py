"""What a long queue costs, in the scheduler and through the API of a real pool."""

from __future__ import annotations

import functools
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from bench import compare, interleave, main, milliseconds, size, within
from pools import BIN, client, command_ms, controller, fresh_home, hirsel
from stores import copy_last_job

from hirsel.devices.simulated.cards import new_card
from hirsel.model.gpus.cards import Survey
from hirsel.model.jobs.options import build_spec
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.messages import Ended, Hello, Reading, Start, Started
from hirsel.model.records import Exit, NodeInfo
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events
from hirsel.simulation.fill import fill
from hirsel.simulation.trace import TraceJob, TraceNode

SHORT, LONG, EACH_ROUND = size((1_000, 100_000, 60), (100, 1_000, 10))
SIZES, UNRELATED, BURST = size(((1_000, 10_000), 30, 200), ((20, 50), 3, 10))
ON_A_NODE = size(500, 50)
SHAPES = [{"gpu": gpu, "time": limit} for gpu in (1, 2, "10GB", 0.5) for limit in ("1h", "8h")]


class Core:
    """The scheduler alone, with nodes of eight cards, whose queue is kept at one length."""

    def __init__(self, length: int, nodes: int = 4) -> None:
        self.pool, self.dice, self.now, self.jobs = SchedulerCore(), random.Random(0), 0.0, 0
        self.running: list[tuple[str, int]] = []
        for name in map(str, range(nodes)):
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


def _wait_in_sizes(folder: Path, megabytes: range) -> None:
    with client(folder) as pool:
        for each in megabytes:
            pool.submit(["true"], env={"PATH": "/usr/bin:/bin"}, gpu=f"{each}MB")


def _unrelated_job(folder: Path) -> Callable[[], float]:
    """Return how to measure the controller's milliseconds of CPU for a job that needs no GPU."""
    threads, pool = Path(f"/proc/{controller(folder).pid}/task"), client(folder)

    def used() -> float:
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads.iterdir()) / 1e6

    def measure() -> float:
        before = used()
        for _ in range(UNRELATED):
            assert pool.submit(["true"]).wait().state == "succeeded"
        return (used() - before) / UNRELATED

    return measure


def _status_ms() -> float:
    return command_ms(BIN / "hirsel", "status")


def _status_during_submissions(folder: Path, first: int) -> float:
    """Return the slowest `hirsel status` while jobs of further sizes are submitted."""
    burst = threading.Thread(target=_wait_in_sizes, args=(folder, range(first, first + BURST)))
    burst.start()
    times = [_status_ms()]
    while burst.is_alive():
        times.append(_status_ms())
    return max(times)


def different_sizes() -> None:
    """One card is taken, and jobs that each ask for a different share of it wait."""
    with fresh_home() as one, fresh_home() as many:
        for folder in (one, many):
            hirsel("up", "--simulate", "a100-80gb", "--cpus", "4", folder=folder)
            hirsel("submit", "--gpu", "1", "--", "sleep", "1d", folder=folder)
        _wait_in_sizes(one, range(1000, 1001))
        ours, theirs, waiting = _unrelated_job(many), _unrelated_job(one), 0
        for count in SIZES:
            _wait_in_sizes(many, range(1000 + waiting, 1000 + count))
            waiting = count
            long, short = interleave(3, ours, theirs)
            measure = f"Controller CPU for one unrelated job, with {count:,} different sizes waiting"
            compare(measure, long, "With one size", short, " ms", within(2))
        idle = median(_status_ms() for _ in range(3))
        busy = _status_during_submissions(many, 1000 + waiting)
        compare(
            f"`hirsel status` with {waiting:,} different sizes waiting, during {BURST} submissions",
            [busy],
            "Idle",
            [idle],
            " ms",
            within(3),
        )


def _fill_ms(count: int) -> float:
    """Return the CPU time to place so many jobs on one node of eight cards."""
    needs = ResourceRequest(gpu=GpuRequest(millionths=1000), millicpus=1)
    jobs = [TraceJob(name=str(number), needs=needs) for number in range(count)]
    began = time.process_time()
    assert all(
        each.node
        for each in fill([TraceNode(name="a", millicpus=64_000, memory_bytes=0, cards=8, model="T4")], jobs)
    )
    return (time.process_time() - began) * 1000


def crowded_node() -> None:
    _fill_ms(10)  # the first placement loads NumPy
    ours, theirs = interleave(  # ten small fills take as long as the large one, and so meet the same noise
        5, lambda: _fill_ms(10 * ON_A_NODE), lambda: sum(_fill_ms(ON_A_NODE) for _ in range(10)) / 10
    )
    measure = f"`simulate` with {10 * ON_A_NODE:,} jobs on one node"
    compare(measure, ours, f"With {ON_A_NODE:,}", theirs, " ms", within(12))


if __name__ == "__main__":
    main(scheduling, submitting, different_sizes, crowded_node)
