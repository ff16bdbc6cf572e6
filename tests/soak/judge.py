"""Judges a soak by what its jobs recorded and what the machines held afterwards. No I/O."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

CELLS = 8192
LEFTOVERS = ("process", "lease", "device", "socket", "file")
MIB = 2**20


@dataclass
class Evidence:
    lives: list = field(default_factory=list)
    accepted: dict = field(default_factory=dict)
    """Each job's kind and steps, by name."""
    cards: dict = field(default_factory=dict)
    """The bytes of each card that may be shared. Any other device has one holder."""
    left: dict = field(default_factory=dict)
    """For each of `LEFTOVERS`, what was found."""
    memory: dict = field(default_factory=dict)
    """Each daemon's resident bytes over time, beginning once it had run every kind of job."""
    unsuccessful: dict = field(default_factory=dict)
    """The pool's reason, for each job that it does not say has succeeded."""
    logs: dict = field(default_factory=dict)


def judge(evidence):
    """The complaints of each check that fails."""
    complaints = {
        "lost": lost(evidence),
        "overlap": overlaps(evidence),
        "slice": held_twice(evidence),
        "result": wrong_results(evidence),
        **{kind: evidence.left.get(kind, ()) for kind in LEFTOVERS},
        "memory": growth(evidence),
        "account": (f"{name} is {why}" for name, why in evidence.unsuccessful.items()),
        "traceback": (f"in the log of {name}" for name, text in evidence.logs.items() if "Traceback" in text),
    }
    return {check: found for check, each in complaints.items() if (found := list(each))}


def attempts_by_job(lives):
    jobs = defaultdict(lambda: defaultdict(list))
    for life in lives:
        jobs[life.job][life.attempt].append(life)
    return jobs


def _finishers(attempt):
    """One life for each rank, if every rank finished."""
    ranks = {life.rank: life for life in attempt if "finished" in life.intents}
    return list(ranks.values()) if len(ranks) == attempt[0].ranks else []


def lost(evidence):
    jobs = attempts_by_job(evidence.lives)
    for name in evidence.accepted:
        if not any(map(_finishers, jobs[name].values())):
            yield f"{name} never finished; it began as {list(jobs[name])[-3:]}"


def overlaps(evidence):
    for name, attempts in attempts_by_job(evidence.lives).items():
        spans = sorted((min(x.first for x in v), max(x.last for x in v), k) for k, v in attempts.items())
        for (_, last, earlier), (first, _, later) in itertools.pairwise(spans):
            if first < last:
                yield f"{name}: {earlier} ran at line {last}, and {later} had begun at line {first}"
        for attempt, lives in attempts.items():
            for one, other in itertools.combinations(lives, 2):
                if one.rank == other.rank and other.first < one.last:
                    yield f"{name}: rank {one.rank} of {attempt} ran twice at once, at line {other.first}"


def held_twice(evidence):
    holders = defaultdict(list)
    for life in evidence.lives:
        for device in life.slices:
            holders[device] = held = [*(x for x in holders[device] if x.last > life.first), life]
            if len(held) > 1 and sum(x.slices[device] for x in held) > evidence.cards.get(device, -1):
                yield f"{device} was held by {[x.attempt for x in held]} at line {life.first}"
        if missed := life.intents.get("missed"):
            yield f"{missed['device']} was taken from {life.attempt}"


def right_result(steps):
    total = sum(range(CELLS))
    for step in range(steps):
        total = (3 * total + CELLS * step) % 2**64
    return total


def wrong_results(evidence):
    jobs = attempts_by_job(evidence.lives)
    for name, (kind, steps) in evidence.accepted.items():
        for attempt, lives in jobs[name].items() if kind.startswith("checkpointing") else ():
            parts = [life.intents["finished"]["result"] for life in _finishers(lives)]
            if parts and sum(parts) % 2**64 != right_result(steps):
                yield f"{name} ended with a wrong result, in {attempt}"


def growth(evidence):
    """The allowance is for code that is loaded only when a fault calls for it."""
    for daemon, (first, *later) in evidence.memory.items():
        if (most := max(later, default=first)) > first * 1.15 + 4 * MIB:
            yield f"{daemon} grew from {first / MIB:.0f} MiB to {most / MIB:.0f} MiB"
