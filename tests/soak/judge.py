"""Judges a soak by what its jobs recorded and what the machines held afterwards. No I/O."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

CELLS = 8192
LEFTOVERS = ("process", "lease", "device", "socket", "file")
MIB = 2**20
TRAINERS = frozenset(("lightning", "huggingface"))
_FLOOD_LINE = re.compile(r"([0-9a-f]{12}) (\d+) \.{200}")
_CLOCK_ALLOWANCE = 1800
"""A job's start and end are this near to the beginning of one of its ranks. Every jump is much larger."""


class Accepted(NamedTuple):
    kind: str
    steps: int
    id: int = 0
    user: str | None = None
    code: str | None = None
    """The digest of its project, as it was submitted."""


class Restore(NamedTuple):
    line: int
    succeeded: set
    """The names of the jobs that the pool had said so of."""
    forgotten: range
    """The ids that may have been given after the backup."""


@dataclass
class Evidence:
    lives: list = field(default_factory=list)
    accepted: dict = field(default_factory=dict)
    """Each job, by name."""
    cards: dict = field(default_factory=dict)
    """The bytes of each card that may be shared. Any other device has one holder."""
    left: dict = field(default_factory=dict)
    """For each of `LEFTOVERS`, what was found."""
    memory: dict = field(default_factory=dict)
    """Each daemon's resident bytes over time, beginning once it had run every kind of job."""
    unsuccessful: dict = field(default_factory=dict)
    """The pool's reason, for each job that it does not say has succeeded."""
    logs: dict = field(default_factory=dict)
    restores: list = field(default_factory=list)
    times: dict = field(default_factory=dict)
    """When the pool says that each job started and ended."""
    outputs: dict = field(default_factory=dict)
    """The log of each flood, as `runs_in` gives it."""
    weights: dict = field(default_factory=dict)
    """The digest of an unbroken run outside the pool, for each of `TRAINERS`."""


def judge(evidence):
    """The complaints of each check that fails."""
    complaints = {
        "lost": lost(evidence),
        "overlap": overlaps(evidence),
        "slice": held_twice(evidence),
        "result": wrong_results(evidence),
        "weights": wrong_weights(evidence),
        "user": wrong_users(evidence),
        "repeat": repeats(evidence),
        "clock": wrong_times(evidence),
        "output": wrong_output(evidence),
        "snapshot": wrong_code(evidence),
        "step": wrong_streams(evidence),
        "booking": broken_bookings(evidence),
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
    for name, job in evidence.accepted.items():
        forgotten = any(job.id in restore.forgotten for restore in evidence.restores)
        if not (forgotten or any(map(_finishers, jobs[name].values()))):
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
    for name, (kind, steps, *_) in evidence.accepted.items():
        for attempt, lives in jobs[name].items() if kind.startswith("checkpointing") else ():
            parts = [life.intents["finished"]["result"] for life in _finishers(lives)]
            if parts and sum(parts) % 2**64 != right_result(steps):
                yield f"{name} ended with a wrong result, in {attempt}"


def _of_accepted(evidence):
    return ((life, job) for life in evidence.lives if (job := evidence.accepted.get(life.job)))


def wrong_weights(evidence):
    for life, job in _of_accepted(evidence):
        end = life.intents.get("finished")
        if end and job.kind in TRAINERS and end["result"] != evidence.weights[job.kind]:
            yield f"{life.job} ended with other weights than an unbroken run, in {life.attempt}"


def wrong_users(evidence):
    for life, job in _of_accepted(evidence):
        if (user := life.intents["began"].get("user", job.user)) != job.user:
            yield f"{life.job} of {job.user} ran as {user}, in {life.attempt}"


def repeats(evidence):
    for restore, life in itertools.product(evidence.restores, evidence.lives):
        if life.first >= restore.line and life.job.partition(".")[0] in restore.succeeded:
            yield f"{life.job} had succeeded before a restore, and ran again as {life.attempt}"


def wrong_times(evidence):
    began = defaultdict(list)
    for life in evidence.lives:
        if at := life.intents["began"].get("at"):
            began[life.job.partition(".")[0]].append(at)
    for name in began.keys() & evidence.times.keys():
        for said in evidence.times[name]:
            if abs(error := min((said - at for at in began[name]), key=abs)) > _CLOCK_ALLOWANCE:
                yield f"the pool's times of {name} are off by {error:.0f} s"


def log_in(answers):
    """Both streams in one text, as notices of dropped output are in the second. An attempt ends its line."""
    log = bytearray()
    for answer in answers:
        for chunk in answer["chunks"]:
            log += b"\n" * (chunk["stream"] != "stdout") + chunk["data"]
        log += b"\n" * answer.get("attempt_over", False)
    return log.decode()


def runs_in(log):
    """Each unbroken run of a flood's lines, as who wrote it and its first and last numbers.

    A notice of dropped output is `None`. A line that a cut has torn is passed over.
    """
    runs = []
    for line in log.splitlines():
        if "were dropped here" in line:
            runs.append(None)
        elif whole := _FLOOD_LINE.fullmatch(line):
            who, number = whole[1], int(whole[2])
            if runs and runs[-1] and (runs[-1][0], runs[-1][2]) == (who, number - 1):
                runs[-1][2] = number
            else:
                runs.append([who, number, number])
    return runs


def wrong_output(evidence):
    """The log of the attempt that counted has its lines in order up to the last, and tells of each gap."""
    last = {life.job: life.intents["finished"] for life in evidence.lives if "finished" in life.intents}
    for name in evidence.outputs.keys() & last.keys():
        expected, told = 0, False
        for run in evidence.outputs[name]:
            if run and run[0] == last[name]["who"]:
                if run[1] < expected or (run[1] > expected and not told):
                    yield f"the log of {name} has line {run[1]} where {expected} belongs"
                expected = run[2] + 1
            told = run is None
        if expected != last[name]["result"]:
            yield f"the log of {name} ends after {expected} of {last[name]['result']} lines"


def wrong_code(evidence):
    for life, job in _of_accepted(evidence):
        if job.code and "finished" in life.intents and life.intents["finished"]["result"] != job.code:
            yield f"{life.job} did not run the code that was submitted, in {life.attempt}"


def wrong_streams(evidence):
    """A command that `exec` reports as a success got all its input, and its caller got all its output."""
    for life in evidence.lives:
        if heard := life.intents.get("heard"):
            left = life.intents.get("left", {})
            for stream in ("input", "output"):
                if left.get(stream) != heard[stream]:
                    yield f"a command in {life.job} and its caller differ on its {stream}"


def broken_bookings(evidence):
    """While a card is booked, no other job begins on it, and the reservation's job begins on no other.

    The job of an earlier reservation is preemptible, so a card can be booked while that job is starting on
    it. Such an attempt must make way: it does not finish, and is gone before the reservation's own begins.
    """
    preemptible = set()
    for booking in (life for life in evidence.lives if life.job.startswith("booking-")):
        card, own = (booking.intents["began"][key] for key in ("card", "own"))
        own_began = min((life.first for life in evidence.lives if life.job == own), default=math.inf)
        for life in (life for life in evidence.lives if booking.first < life.first < booking.last):
            made_way = life.job in preemptible and life.last < own_began and "finished" not in life.intents
            if life.slices and (card in life.slices) != (life.job == own) and not made_way:
                yield f"{life.job} began on {list(life.slices)} while {card} was booked for {own}"
        preemptible.add(own)


def growth(evidence):
    """The allowance is for code that is loaded only when a fault calls for it."""
    for daemon, (first, *later) in evidence.memory.items():
        if (most := max(later, default=first)) > first * 1.15 + 4 * MIB:
            yield f"{daemon} grew from {first / MIB:.0f} MiB to {most / MIB:.0f} MiB"
