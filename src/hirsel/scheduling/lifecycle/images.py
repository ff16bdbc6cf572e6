"""These handlers apply what a node says of a job's image while an attempt waits for it."""

from __future__ import annotations

from hirsel.model.images import DIGEST
from hirsel.model.messages import Pin
from hirsel.model.records import Task
from hirsel.model.text import printable
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState

_LONGEST_TEXT = 600


def on_resolved(state: PoolState, node: NodeLedger, task: Task, digest: str) -> None:
    """Pin the job's image to the first digest that any node finds, and tell this node which that is."""
    entry = state.jobs[task.job]
    if entry.job.image_digest is None and DIGEST.fullmatch(digest):
        entry.job.image_digest = digest
        state.save_job(entry)
    if entry.job.image_digest:
        state.order(node.id, Pin(task.attempt.ticket, entry.job.image_digest))


def on_pulling(state: PoolState, node: NodeLedger, task: Task, text: str) -> None:
    for rank in task.attempt.ranks:
        if rank.place.node == node.id and not rank.vacant:
            rank.pulling = printable(text[:_LONGEST_TEXT])
    state.save_task(task)
