"""These functions work out, from a program's runs, the share that its next task should get."""

from __future__ import annotations

from collections.abc import Sequence

from hirsel.model.programs import Run
from hirsel.model.text import counted
from hirsel.model.units import GIB, MIB, format_size
from hirsel.scheduling.state.programs import Estimate

MARGIN, FIRST_MARGIN = 0.05, 0.35
"""A peak gets the first as its margin, and the second divided by the number of runs."""
RERUN_COST = 8.0
"""Running a task again weighs as much as holding the largest share for this many tasks."""
HALF_LIFE = 16
"""A run counts half as much as one that came so many runs after it."""
OWN_RUNS = 3
"""An array goes by its own tasks alone, once so many have ended."""
_KEPT_DOWN_TO = 0.9
"""A share stays as it is until the runs call for less than this part of it."""
_LEAST_TRIAL = 2 * GIB


def rounded(size: float) -> int:
    """Round up to one of sixteen sizes between powers of two, so that jobs' requests are alike."""
    step = max(128 * MIB, 1 << max(0, int(size).bit_length() - 5))
    return -(-int(size) // step) * step


def enough_for(run: Run, margin: float = MARGIN) -> int:
    """Return the share that should do for a task like this run."""
    by_peak = rounded(run.peak_bytes * (1 + margin) + run.allowance_bytes)
    if run.state == "outgrown":
        return max(by_peak, rounded(run.outgrown_bytes * 1.5))
    # A peak that would have fitted in a share which was too small has missed the true one.
    return (
        run.held_bytes
        if run.at_cap or run.peak_bytes + run.allowance_bytes <= run.outgrown_bytes
        else by_peak
    )


def own_runs(runs: Sequence[Run], job: int) -> list[Run] | None:
    """Return an array's own runs, if they are enough to go by."""
    own = [run for run in runs if run.job == job]
    return own if sum(run.state != "running" for run in own) >= OWN_RUNS else None


def estimate(runs: Sequence[Run], previous: int | None = None) -> Estimate | None:
    """Return the share for the next task, or `None` if the runs say nothing. `previous` is the last one."""
    # A task that still runs may not have reached its peak, so it cannot speak for a smaller share.
    ended = max((run.peak_bytes for run in runs if run.state == "succeeded"), default=0)
    runs = [run for run in runs if run.state != "running" or run.peak_bytes > ended or run.outgrown_bytes]
    if not runs:
        return None
    if all(run.at_cap or run.state == "outgrown" for run in runs) and (greedy := _for_greedy(runs)):
        return greedy
    margin = MARGIN + FIRST_MARGIN / len(runs)
    sizes = [enough_for(run, margin) for run in runs]
    size = _cheapest(sizes)
    if previous and previous * _KEPT_DOWN_TO <= size < previous:
        size = previous
    covered = [(each, run) for each, run in zip(sizes, runs, strict=True) if each <= size]
    return Estimate(size, _reason(runs, max(covered, key=lambda pair: pair[0])[1], len(runs) - len(covered)))


def _cheapest(sizes: Sequence[int]) -> int:
    """Return the size that covers all the runs, but for any that are both rare and much larger."""
    weights = [0.5 ** (age / HALF_LIFE) for age in reversed(range(len(sizes)))]
    price, uncovered, costs = RERUN_COST * max(sizes) / sum(weights), 0.0, dict[int, float]()
    for size, weight in sorted(zip(sizes, weights, strict=True), reverse=True):
        costs.setdefault(size, size + uncovered * price)
        uncovered += weight
    return min(costs, key=costs.__getitem__)


def _for_greedy(runs: Sequence[Run]) -> Estimate | None:
    """Size a program that takes whatever it is allowed. Only a smaller share can show that one will do."""
    too_small = max(run.outgrown_bytes for run in runs)
    reason = "it takes all the memory that it is allowed, so its need cannot be measured"
    if proven := [run.held_bytes for run in runs if run.state == "succeeded" and run.held_bytes > too_small]:
        size, trial = min(proven), rounded(min(proven) * 2 / 3)
        reason += f"; {format_size(size)} has been enough"
        reason += f", and {format_size(too_small)} too little" * bool(too_small)
        return Estimate(size, reason, trial if not too_small and trial >= _LEAST_TRIAL else None)
    running = [run.held_bytes for run in runs if run.state == "running" and run.held_bytes > too_small]
    return Estimate(max(running), reason) if running else None


def _reason(runs: Sequence[Run], largest: Run, left_out: int) -> str:
    noun = "unfinished run" if all(run.state == "running" for run in runs) else "run"
    basis = f"learnt from {counted(len(runs), noun)}"
    if largest.state == "outgrown" or (not largest.at_cap and largest.peak_bytes < largest.outgrown_bytes):
        basis += f", of which one outgrew {format_size(largest.outgrown_bytes)}"
    elif largest.at_cap:
        basis += f", of which one took all of {format_size(largest.held_bytes)}"
    else:
        basis += f", as a peak of {format_size(largest.peak_bytes)} and a margin"
    return basis + f", leaving out {counted(left_out, 'rare larger run')}" * bool(left_out)
