"""This module turns the scheduler's notices into notifications, one for each URL of the job."""

from __future__ import annotations

from hirsel.controller.notifications.outbox import Outbox
from hirsel.controller.notifications.wording import message_of
from hirsel.controller.store.notifications import Notification
from hirsel.controller.store.records import Store
from hirsel.model.jobs.submission import Submission
from hirsel.model.records import Job, Task
from hirsel.scheduling.state.pool_state import Changes, PoolView


def notifications_for(
    changes: Changes, new: tuple[int, Submission] | None, store: Store, state: PoolView, outbox: Outbox
) -> list[Notification]:
    """Return those to store with `changes`. Neither its records nor the `new` job are in the store yet."""
    notifications = []
    for notice in changes.notices:
        job = notice.job
        task = notice.task or _task_to_describe(job, changes, store)
        command = new[1].command if new and new[0] == job.id else store.command(job.id)
        message = message_of(notice, task, lambda node: state.nodes[node].name)
        notifications += outbox.address(message, command.notify, command.user, job.id)
    return notifications


def _task_to_describe(job: Job, changes: Changes, store: Store) -> Task | None:
    """Return a plain job's one task, or an array's first that failed."""
    indices = [0]
    if job.spec.array is not None:
        failed = [x.index for x in changes.tasks.values() if x.job == job.id and x.state == "failed"]
        indices = store.failed_indices(job.id, 1) + failed if job.failed else []
    if not indices:
        return None
    return changes.tasks.get((job.id, min(indices))) or store.task(job.id, min(indices))
