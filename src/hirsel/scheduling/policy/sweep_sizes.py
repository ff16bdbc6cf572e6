"""These functions find which of a sweep's parameters decide its tasks' sizes, and which tasks go alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import Factor
from hirsel.model.programs import Run
from hirsel.scheduling.policy.share_estimates import OWN_RUNS, enough_for, estimate
from hirsel.scheduling.state.pool_state import OpenJob
from hirsel.scheduling.state.programs import Estimate, SweepRuns

PROBE_SECONDS = 120.0
"""The tasks with one value of a parameter wait no longer than this for the first of them to be measured."""
_PROBED_VALUES, _PROBED_TASKS = 8, 3
"""That is worth it for a parameter with at most so many values, and at least so many tasks for each."""
_NOISE = 0.1
"""Sizes that differ by about this part need no parameter to explain them."""
_PRICE_OF_A_GROUP = 3.0
_MOST_RUNS, _MOST_AT_ONCE = 128, 64


def add_run(entry: OpenJob, run: Run) -> None:
    """Add a run to a sweep's own, in place of the task's earlier one."""
    if (sweep := entry.sweep_runs) is not None:
        sweep.runs.pop(run.index, None)
        sweep.runs[run.index], sweep.deciding = run, None
        if len(sweep.runs) > _MOST_RUNS + len(entry.live):
            del sweep.runs[next(index for index in sweep.runs if index not in entry.live)]


def deciding(sweep: SweepRuns) -> tuple[Factor, ...]:
    """Return the factors that explain the runs' sizes. Each in turn must explain more than chance would."""
    if sweep.deciding is None:
        runs = [run for run in islice(reversed(sweep.runs.values()), _MOST_RUNS) if not run.at_cap]
        sizes = [(run.index, math.log(enough_for(run))) for run in runs]
        chosen: tuple[Factor, ...] = ()
        while True:
            trials = [chosen, *((*chosen, each) for each in sweep.factors if each not in chosen)]
            if (best := min(trials, key=lambda factors: _misfit(sizes, factors))) == chosen:
                break
            chosen = best
        sweep.deciding = chosen
    return sweep.deciding


def _misfit(sizes: Sequence[tuple[int, float]], factors: Sequence[Factor]) -> float:
    """Score a grouping of logarithms of sizes as an information criterion does. Less is better."""
    groups = defaultdict(list)
    for index, size in sizes:
        groups[_values(factors, index)].append(size)
    if (freedom := len(sizes) - len(groups)) < 2:
        return math.inf
    squares = sum(sum(x * x for x in each) - sum(each) ** 2 / len(each) for each in groups.values())
    return len(sizes) * math.log(squares / freedom + _NOISE**2) + _PRICE_OF_A_GROUP * len(groups)


def _values(factors: Sequence[Factor], index: int) -> tuple[int, ...]:
    return tuple([factor.value_of(index) for factor in factors])


def estimate_for(sweep: SweepRuns, index: int, overall: Estimate) -> Estimate:
    """Go by the runs that are like this task in the deciding parameters, if there are any."""
    factors = deciding(sweep)
    own = _values(factors, index)
    like = [run for run in sweep.runs.values() if factors and _values(factors, run.index) == own]
    if (found := estimate(like[-_MOST_RUNS:])) is None:
        return overall
    # One running task may be far from its peak, but several seldom are.
    if found.size < overall.size and len(like) < OWN_RUNS and all(run.state == "running" for run in like):
        return overall
    names = " and ".join(factor.name for factor in factors)
    return found._replace(reason=f"by the tasks with the same {names}, {found.reason}")


def _probed(entry: OpenJob) -> list[Factor]:
    assert entry.sweep_runs is not None
    most = min(_PROBED_VALUES, entry.job.size // _PROBED_TASKS)
    return [factor for factor in entry.sweep_runs.factors if factor.values <= most]


def is_probe(entry: OpenJob, index: int) -> bool:
    """Say whether a task is the first with some value of a parameter, so that others will wait for it."""
    return any(factor.first_like(index) == index for factor in _probed(entry))


def awaited_probe(entry: OpenJob, index: int, now: float) -> str | None:
    """Say why this task is not to start yet. If its size is wrong, only one task should find that out."""
    assert entry.sweep_runs is not None
    for factor in _probed(entry):
        if task := entry.live.get(first := factor.first_like(index)):
            since = entry.grants[task.attempt.grant].start or 0
            if first not in entry.sweep_runs.steady and now - since < PROBE_SECONDS:
                return (
                    f"waits for --gpu auto to measure task {first}, the first with its value of {factor.name}"
                )
    return None


def end_of_batch(entry: OpenJob, now: float) -> int:
    """Return an index below which all fresh tasks may start with the first, and with its share."""
    assert entry.sweep_runs is not None
    factors, probed, head = deciding(entry.sweep_runs), _probed(entry), entry.job.fresh[0][0]
    last = head
    for index in islice(array_indices.each(entry.job.fresh), 1, _MOST_AT_ONCE):
        if (
            _values(factors, index) != _values(factors, head)
            or any(factor.first_like(index) >= head for factor in probed)
            or is_probe(entry, head)
            or awaited_probe(entry, index, now)
        ):
            break
        last = index
    return last + 1
