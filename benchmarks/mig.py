"""Replays seeded mixes of jobs on eight A100s through the real scheduler, on a simulated clock.

It compares instances made on demand with whole cards only, and with the best fixed layout that a search
finds for each trace, in hindsight. That search takes many minutes, so what it found is kept here, and only
replayed. No GPU is involved, so the jobs' speeds are a model.
"""

import functools
import heapq
import itertools
import math
import random
import sys
from typing import NamedTuple

from bench import NO_TARGET, Target, arguments, at_least, compare, main, options, size
from msgspec.structs import replace

from hirsel.devices.changes import MakeInstance, RemoveInstance
from hirsel.devices.simulated.cards import changed, new_card
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import Card, Survey
from hirsel.model.jobs.options import build_spec
from hirsel.model.messages import Ended, Hello, Prepare, Reading, Start, Started
from hirsel.model.records import DeviceAssignment, Exit, NodeInfo
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events

CARDS, JOBS, BACKLOG = 8, size(600, 40), 24
SECONDS_TO_CHANGE = 5.0
"""To make or to destroy one instance. A node does one at a time."""
MEDIAN_SECONDS = 600.0

KINDS = {"4GB": 2, "9GB": 3, "19GB": 5, "38GB": 7}
"""The memory that a job asks for, and the compute slices that it can keep busy. With fewer it is slower."""
SMALL, MIDDLING, LARGE = (85, 10, 4, 1), (10, 45, 40, 5), (10, 10, 30, 50)
MIXES = {
    "steady, mostly small": [(60, 20, 12, 8)],
    "steady, even": [(25, 25, 25, 25)],
    "shifting": [SMALL, LARGE, SMALL, MIDDLING],
}
LAYOUTS = (
    (("7g.40gb", 0),),
    (("4g.20gb", 0), ("3g.20gb", 4)),
    (("2g.10gb", 0), ("2g.10gb", 2), ("3g.20gb", 4)),
    (("2g.10gb", 0), ("1g.5gb", 2), ("1g.5gb", 3), ("3g.20gb", 4)),
    (("4g.20gb", 0), ("2g.10gb", 4), ("1g.10gb", 6)),
    (*(("1g.5gb", at) for at in range(4)), ("3g.20gb", 4)),
    (("2g.10gb", 0), ("2g.10gb", 2), ("2g.10gb", 4), ("1g.10gb", 6)),
    (*(("1g.5gb", at) for at in range(6)), ("1g.10gb", 6)),
)
FOUND: dict[tuple[str, int], tuple[int, ...]] = {
    ("steady, mostly small", 0): (0, 0, 1, 1, 6, 6, 7, 7),
    ("steady, even", 0): (0, 0, 0, 0, 1, 2, 2, 6),
    ("shifting", 0): (0, 0, 0, 1, 2, 2, 2, 3),
    ("shifting", 1): (0, 0, 0, 0, 1, 2, 2, 3),
    ("shifting", 2): (0, 0, 0, 1, 2, 4, 5, 6),
}
"""Each card's layout, by mix and seed. `--search` prints these; run it when the model changes."""


class Job(NamedTuple):
    size: str
    seconds: float
    """On a whole card."""


def trace(mix: str, seed: int) -> list[Job]:
    dice, phases = random.Random(seed), MIXES[mix]
    sizes = [kind for phase in phases for kind in dice.choices(list(KINDS), phase, k=JOBS // len(phases))]
    return [Job(kind, dice.lognormvariate(math.log(MEDIAN_SECONDS), 0.7)) for kind in sizes]


class Replay:
    """One node. The next job is submitted whenever fewer than `BACKLOG` wait."""

    def __init__(self, jobs: list[Job], cards: list[Card], whole: bool = False) -> None:
        self.jobs, self.whole, self.pool = jobs, whole, SchedulerCore()
        self.cards = {card.uuid: replace(card, index=at) for at, card in enumerate(cards)}
        self.now = self.node_free_at = 0.0
        self.waiting = 0
        self._due: list[tuple[float, int, Prepare | Ended]] = []
        self._order = itertools.count()

    def jobs_an_hour(self) -> float:
        info = NodeInfo(id="n", name="n", millicpus=10**6, memory_bytes=0)
        self._tell(
            events.Joined(Hello(info=info, reading=self._reading(), keeper="", tickets=[], reports=[]))
        )
        for number, job in enumerate(self.jobs):
            while self.waiting >= BACKLOG:
                self._advance()
            self.waiting += 1
            self._tell(
                events.Submitted(number, "", build_spec({"gpu": 1 if self.whole else job.size}, "job"))
            )
        while self._due:
            self._advance()
        assert not self.pool.state.jobs
        return len(self.jobs) / self.now * 3600

    def _advance(self) -> None:
        self.now, _, what = heapq.heappop(self._due)
        if isinstance(what, Ended):
            self._tell(events.Reported("n", [what]))
            return
        for lease in what.leases:
            card = self.cards[lease.card_uuid]
            for change in self._changes(lease):
                card = changed(card, change)
            self.cards[card.uuid] = replace(card, cuts=tuple(replace(cut, ours=True) for cut in card.cuts))
        self._tell(events.Reported("n", [replace(self._reading(), prepared=(what.id,))]))

    def _tell(self, event: events.Event) -> None:
        orders = self.pool.handle(event, self.now)
        self.pool.take_changes()
        for _, order in orders:
            if isinstance(order, Prepare):
                changes = sum(len(self._changes(lease)) for lease in order.leases)
                self.node_free_at = max(self.now, self.node_free_at) + changes * SECONDS_TO_CHANGE
                heapq.heappush(self._due, (self.node_free_at, next(self._order), order))
            elif isinstance(order, Start):
                self._run(order)

    def _run(self, start: Start) -> None:
        job, ticket, profile = self.jobs[start.job], start.tasks[0].ticket, start.places[0].leases[0].profile
        end = self.now + job.seconds * max(1.0, KINDS[job.size] / int((profile or "7")[0]))
        heapq.heappush(self._due, (end, next(self._order), Ended(ticket, 0, Exit(at=end, code=0))))
        self.waiting -= 1
        self._tell(events.Reported("n", [Started(ticket, 0, 1, self.now)]))

    def _changes(self, lease: DeviceAssignment) -> list[MakeInstance | RemoveInstance]:
        card = self.cards[lease.card_uuid]
        cut = card.profile(lease.profile).at(lease.start)
        return [*(RemoveInstance(other) for other in card.cuts if cut.clashes(other)), MakeInstance(cut)]

    def _reading(self) -> Reading:
        return Reading(Survey(tuple(self.cards.values())))


def a100s(mode: str) -> list[Card]:
    return [new_card("a100-40gb", mode, at, "") for at in range(CARDS)]


def fixed_rate(jobs: list[Job], choice: tuple[int, ...]) -> float:
    cards = []
    for card, layout in zip(a100s("mig"), choice, strict=True):
        for profile, start in LAYOUTS[layout]:
            card = changed(card, MakeInstance(card.profile(profile).at(start)))
        cards.append(replace(card, mig_profiles=(), cuts=()))
    try:
        return Replay(jobs, cards).jobs_an_hour()
    except BadRequest:  # some job fits no instance
        return 0.0


def search(jobs: list[Job]) -> tuple[int, ...]:
    """Climbs from an even start, changing one card's layout at a time, until no change helps."""
    rate = functools.cache(functools.partial(fixed_rate, jobs))
    best = (0, 0, 1, 1, 2, 4, 6, 7)
    while True:
        others = itertools.product(range(CARDS), range(len(LAYOUTS)))
        near = sorted({tuple(sorted((*best[:at], new, *best[at + 1 :]))) for at, new in others})
        random.Random(0).shuffle(near)
        if (better := next((each for each in near if rate(each) > rate(best)), None)) is None:
            return best
        best = better


def fixed_layouts(mix: str, traces: list[list[Job]]) -> dict[int, tuple[int, ...]]:
    """By seed. Without `--search`, only those that are known."""
    for seed, jobs in enumerate(traces) if options.search else ():
        FOUND[mix, seed] = search(jobs)
        print(f"{(mix, seed)}: {FOUND[mix, seed]},", file=sys.stderr)
    return {seed: FOUND[mix, seed] for seed in range(len(traces)) if (mix, seed) in FOUND}


def throughput() -> None:
    for mix in MIXES:
        traces = [trace(mix, seed) for seed in range(options.seeds)]
        ours = [Replay(jobs, a100s("mig")).jobs_an_hour() for jobs in traces]
        whole = [Replay(jobs, a100s(""), whole=True).jobs_an_hour() for jobs in traces]
        measure, unit = f"MIG on demand, {mix}", " jobs an hour"
        compare(measure, ours, "Whole cards only", whole, unit, at_least(1.3))
        if options.no_search:
            continue
        layouts = fixed_layouts(mix, traces)
        target = Target("above 1x", lambda ratio: ratio > 1) if len(MIXES[mix]) > 1 else NO_TARGET
        fixed = [fixed_rate(traces[seed], layout) for seed, layout in layouts.items()]
        measure = f"{measure}, on {len(layouts)} of its {len(traces)} traces"
        compare(measure, [ours[seed] for seed in layouts], "The best fixed layout", fixed, unit, target)


if __name__ == "__main__":
    parser = arguments()
    parser.add_argument("--seeds", type=int, default=size(3, 1))
    layouts = parser.add_mutually_exclusive_group()
    layouts.add_argument("--search", action="store_true", help="look for the best fixed layouts anew")
    layouts.add_argument("--no-search", action="store_true", help="leave out the fixed layouts")
    main(throughput, parser=parser)
