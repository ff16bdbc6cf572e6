"""This module decides which task to blame when a node's keeper keeps dying.

Every rank on the node is lost with the keeper, so the tasks beside the cause are lost as often as it is.
One task is blamed at a time, and the others start their count again.
"""

from __future__ import annotations

from hirsel.model.limits import MAX_KEEPER_LOSSES
from hirsel.model.records import Task
from hirsel.scheduling.lifecycle.retries import saved_a_later_step
from hirsel.scheduling.state.orders import nodes_of
from hirsel.scheduling.state.pool_state import PoolState

EARLY = 300.0
"""An attempt that ran for more seconds than this before it lost its keeper is not suspected."""
KEEPER_KILLED = (
    f"its node's keeper died under it {MAX_KEEPER_LOSSES} times in a row, so it is not requeued again; "
    "a command such as `pkill python` in the job would do that"
)


def count_keeper_loss(state: PoolState, task: Task) -> bool:
    """Count the attempt that has just ended, and return whether its task is now to blame."""
    if not _lost_its_keeper_early(state, task):
        task.keeper_losses = 0
        return False
    task.keeper_losses += 1
    if task.keeper_losses < MAX_KEEPER_LOSSES:
        return False
    others = _other_suspects(state, task)
    own = task.keeper_losses, task.job, task.index  # among equals, the newest is blamed
    if any((each.keeper_losses + _is_uncounted(state, each), each.job, each.index) > own for each in others):
        return False
    for other in others:
        other.keeper_losses = -_is_uncounted(state, other)
        state.save_task(other)
    return True


def _lost_its_keeper_early(state: PoolState, task: Task) -> bool:
    attempt = task.attempt
    if not any(rank.exit and rank.exit.halt and rank.exit.halt.keeper_lost for rank in attempt.ranks):
        return False
    if attempt.halt and (attempt.halt.planned or attempt.halt.cause == "cancel"):
        return False
    if any(state.nodes[node].leaving for node in nodes_of(attempt)):  # someone ran `hirsel down` there
        return False
    return state.now - (attempt.started_at or state.now) < EARLY and not saved_a_later_step(task)


def _is_uncounted(state: PoolState, task: Task) -> bool:
    """Return whether the task has lost the same keeper, and its attempt's end has yet to be handled."""
    return task.under_way and any(
        rank.pid is not None or rank.keeper != state.nodes[rank.place.node].keeper
        for rank in task.attempt.ranks
    )


def _other_suspects(state: PoolState, task: Task) -> list[Task]:
    nodes = set(nodes_of(task.attempt))
    return [
        other
        for entry in state.jobs.values()
        for other in (*entry.live.values(), *(entry.again or {}).values())
        if other is not task
        and other.keeper_losses > 0
        and other.attempts
        and nodes.intersection(nodes_of(other.attempt))
    ]
