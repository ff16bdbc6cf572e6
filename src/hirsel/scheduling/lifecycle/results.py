"""This handler keeps the last value of each name that a task's ranks report."""

from __future__ import annotations

from hirsel.model.jobs.results import take_values
from hirsel.model.messages import Results
from hirsel.model.records import Task, TaskResults
from hirsel.scheduling.lifecycle.overruns import warn
from hirsel.scheduling.state.pool_state import PoolState

_SAVE_INTERVAL = 10.0
"""A running task's new values are stored this seldom. Its keeper repeats them after a restart."""


def on_results(state: PoolState, task: Task, rank: int, results: Results) -> None:
    """Take in a rank's values. Within one attempt, a name belongs to the lowest rank that reports it."""
    kept = task.results = task.results or TaskResults()
    if kept.attempt != task.attempt.number:
        kept.attempt, kept.ranks = task.attempt.number, {}
    names, gang = len(kept.values), len(task.attempt.ranks) > 1
    own = {name: value for name, value in results.values.items() if rank <= kept.ranks.get(name, rank)}
    problem = take_values(kept.values, own.items())
    if gang:
        kept.ranks |= dict.fromkeys(own.keys() & kept.values.keys(), rank)
    if problem := results.problem or problem:
        warn(state, task, "results", f"rank {rank}: " * gang + problem[:1000])
    elif not gang and "results" in task.attempt.warnings:  # a file that was half written is now whole
        del task.attempt.warnings["results"]
        state.save_task(task)
    if len(kept.values) > names or state.now - kept.saved_at >= _SAVE_INTERVAL:
        kept.saved_at = state.now
        state.save_task(task)
