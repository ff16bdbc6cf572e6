"""The controller stores first and acts second: no order or answer leaves before its cause is on disk."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator

from tornado.iostream import IOStream

from hirsel.config.settings import PoolSettings
from hirsel.controller.loading import load_scheduler
from hirsel.controller.notifications.addressing import notifications_for
from hirsel.controller.notifications.outbox import Outbox
from hirsel.controller.notifications.sender_client import UrlChecker
from hirsel.controller.sessions import Sessions
from hirsel.controller.start_orders import complete_start
from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.clock_steps import move_times
from hirsel.controller.store.continuity import Continuity
from hirsel.controller.store.notifications import NotificationStore
from hirsel.controller.store.records import Store
from hirsel.controller.store.snapshot_stores import SnapshotStores
from hirsel.controller.store.steps import StepStore
from hirsel.controller.telemetry.card_history import History
from hirsel.controller.telemetry.pod_usage import Pods
from hirsel.home.layout import Home
from hirsel.home.users import users_base
from hirsel.model.errors import HirselError, NotFound, StoreFailed
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.submission import Submission
from hirsel.model.messages import Ended, Order, Start, Started, Stored
from hirsel.model.records import Job, Task
from hirsel.model.steps import Step
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state.events import DeadlineSet, Event, Reported, Tallied
from hirsel.scheduling.state.pool_state import PoolState, PoolView

logger = logging.getLogger(__name__)
_COMMIT_DELAY = 0.01


class Controller:
    """Connects the scheduler to the store and the agents.

    It applies each event, commits the changes, and then sends the orders.
    """

    def __init__(
        self, home: Home, settings: PoolSettings, store: Store, own_node: str, shared: bool = False
    ) -> None:
        self.home, self.settings, self.store, self.own_node = home, settings, store, own_node
        self.shared, self.allows_mpi = shared, settings.allow_mpi or not shared
        self.tethers: dict[int, IOStream | None] = {}
        """The jobs that are tied to their submitters, each with the connection that holds it."""
        self.users_folder = os.path.join(users_base(home), own_node)
        self.readers: dict[int, dict[IOStream, int]] = {}
        """By job, the connections of its attached submitter, each with the one rank that it reads or -1."""
        self.sessions, self.pods, self.history = Sessions(), Pods(), History(home.card_history)
        self.channel_clients: dict[tuple[int, str], IOStream | None] = {}
        """By ticket and name, the connection on which each open channel was last read."""
        self.outbox, self.url_checker = Outbox(NotificationStore(store.database)), UrlChecker()
        self.steps = StepStore(store.database)
        self.snapshots = SnapshotStores(home.snapshots, store.database)
        self.address: str | None = None
        """Where it listens for other machines, if it does."""
        self.allocation: str | None = None
        """The Slurm job that it runs in."""
        self.down_for_good = asyncio.Event()
        self.store_problem: str | None = None
        self.backup_problem: str | None = None
        self.after_commit: Callable[[], None] = lambda: None
        self.wire_step: Callable[[Step, list[tuple[str, int]]], Awaitable[None]] | None = None
        """This joins a step's tasks into an MPI world, given how many each node has."""
        self.clock = PoolClock(store.database)
        """The time of day, which does not jump. Use it in place of `time.time`."""
        self.continuity = Continuity(home, store)
        self.continuity.start(has_nodes=bool(own_node))
        self.pool = self._load()
        self._orders: list[tuple[str, Order]] = []
        self._commit_due = self._flush_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[int | None, set[asyncio.Future[None]]] = {}

    @property
    def view(self) -> PoolView:
        return self.pool.state

    def _load(self, previous: PoolState | None = None) -> SchedulerCore:
        self.last_job = int(self.store.number("last_job"))
        pool = load_scheduler(self.store, self.settings, self.own_node, self.clock, previous)
        tied = (id for id, entry in pool.state.jobs.items() if entry.job.spec.tied)
        self.tethers = {id: self.tethers.get(id) for id in tied}
        return pool

    def apply(self, event: Event) -> None:
        """Apply an event, and commit it together with whatever else happens in this turn of the loop."""
        try:
            self._orders += self.pool.handle(event, self.clock.now())
        except HirselError:
            raise
        except Exception:
            self.reload()  # a defect must not reach the disk half applied
            raise
        if self._can_wait(event):
            self._commit_due = True
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _COMMIT_DELAY, self._on_commit_timer
            )
        else:
            self._commit_soon()

    def _can_wait(self, event: Event) -> bool:
        """Return whether the event may share the next commit, as starts and ends that nothing waits for may.

        Keepers keep those reports until then.
        """
        changes = self.pool.state.changes
        return (
            isinstance(event, Reported)
            and all(isinstance(report, Started | Ended) for report in event.reports)
            and all(isinstance(order, Stored) for _, order in self._orders)
            and self._watchers.keys().isdisjoint((None, *changes.jobs, *(job for job, _ in changes.tasks)))
        )

    def _on_commit_timer(self) -> None:
        self._timer = None
        self.flush()

    def order(self, node: str, order: Order) -> None:
        """Send an order after those that are waiting for the next commit."""
        self._orders.append((node, order))
        self._commit_soon()

    def apply_and_commit(self, event: Event, new: tuple[int, Submission] | None = None) -> None:
        """Apply and commit a client's request, or raise with nothing changed."""
        self.apply(event)
        self._commit(new)

    def flush(self) -> None:
        """Make the store agree with memory."""
        if self._commit_due:
            with contextlib.suppress(StoreFailed):
                self._commit()

    def _commit_soon(self) -> None:
        self._commit_due = True
        if not self._flush_scheduled:
            self._flush_scheduled = True
            asyncio.get_running_loop().call_soon(self.flush)

    def _commit(self, new: tuple[int, Submission] | None = None) -> None:
        self._commit_due = self._flush_scheduled = False
        if changes := self.pool.take_changes():
            outgoing = notifications_for(changes, new, self.store, self.view, self.outbox)
            try:
                self.store.save(changes, self.pool.state.last_ticket, new, outgoing)
            except StoreFailed as error:
                if self.store_problem != str(error):
                    logger.error("%s", error)
                self.store_problem = str(error)
                self.reload()
                raise
            self.store_problem = None
            self.outbox.add(outgoing)
            self.last_job = new[0] if new else self.last_job
            self.continuity.file.advance(self.last_job, self.pool.state.last_ticket)
        orders, self._orders = self._orders, []
        for _, order in orders:
            if isinstance(order, Start):
                complete_start(order, self.store, new, with_keys=len(self.pool.state.nodes) > 1)
        self.sessions.send(orders)
        self.after_commit()
        if changes and self._watchers:
            for job in {None, *changes.jobs, *(job for job, _ in changes.tasks)}:
                self.wake(job)

    def reload(self) -> None:
        """Go back to what is stored. The agents join again and repeat all that was not."""
        self._orders = []
        self.sessions.drop_all()
        self.pool = self._load(self.pool.state)

    def check_clock(self) -> None:
        """Take on the machine's time of day if that is due. The reload begins every running total afresh."""
        if step := self.clock.check():
            with contextlib.suppress(StoreFailed):
                self.apply_and_commit(Tallied())
                move_times(self.store, step)
                self.clock.take(step)
                self.reload()
                if (ends_at := self.view.term.ends_at) is not None:
                    self.apply(DeadlineSet(ends_at + step.seconds))

    async def wait_for_change(self, job: int | None, timeout: float) -> bool:
        """Wait until the job (or any, for `None`) changes, or else the time is up."""
        watcher = asyncio.get_running_loop().create_future()
        watchers = self._watchers.setdefault(job, set())
        watchers.add(watcher)
        try:
            await asyncio.wait([watcher], timeout=timeout)
        finally:
            watchers.discard(watcher)
            if not watchers and self._watchers.get(job) is watchers:
                del self._watchers[job]
        self.flush()
        return watcher.done()

    def wake(self, job: int | None) -> None:
        for watcher in self._watchers.pop(job, ()):
            if not watcher.done():
                watcher.set_result(None)

    def checkpoints_of(self, user: str | None) -> str:
        """Return the folder on the controller's node for the checkpoints of jobs that name none."""
        return os.path.join(self.users_folder, user, "checkpoints") if user else self.home.checkpoints

    def shared_logs(self, node: str) -> str | None:
        """Return the folder of a node's logs, if it is in this home and so readable without the node."""
        logs = self.pool.state.nodes[node].record.info.logs
        inside = logs and os.path.realpath(logs).startswith(os.path.realpath(self.home.nodes) + "/")
        return logs if logs and inside and os.path.isdir(logs) else None

    def job(self, job_id: int) -> Job:
        if entry := self.pool.state.jobs.get(job_id):
            return entry.job
        if job := self.pool.state.changes.jobs.get(job_id) or self.store.job(job_id):
            return job
        if 0 < job_id <= self.last_job and not self.continuity.gave("last_job", job_id):
            raise NotFound(
                f"there is no job {job_id}; if there was, its record was lost with an earlier store"
            )
        if 0 < job_id <= self.last_job:
            raise NotFound(f"job {job_id} ended long enough ago that it was pruned")
        raise NotFound(f"there is no job {job_id}; `hirsel jobs --all` lists them")

    def task(self, job: Job, index: int) -> Task:
        """Return a task's record, or make one up for a task that has never been given out."""
        if (entry := self.pool.state.jobs.get(job.id)) and index in entry.live:
            return entry.live[index]
        if array_indices.contains(job.fresh, index):
            return Task(job=job.id, index=index)
        if array_indices.contains(job.skipped, index):
            return Task(
                job=job.id, index=index, state="cancelled", reason=job.cancel_reason, ended_at=job.ended_at
            )
        if task := self.pool.state.changes.tasks.get((job.id, index)) or self.store.task(job.id, index):
            return task
        if task := self.store.lost_task(job, index):
            return task
        raise NotFound(f"job {job.id} has no task {index}")

    def lineage(self, task: Task) -> Iterator[Task]:
        """Yield the task, and those whose checkpoint folder it has taken on, as far back as they are kept."""
        with contextlib.suppress(NotFound):
            while True:
                yield task
                if (earlier := self.store.command(task.job).resume_from) is None:
                    return
                job = self.job(earlier[0])
                index = task.index if earlier[1] is None else earlier[1]
                task = self.task(job, index if job.spec.array else 0)

    def resolve(self, ref: Ref) -> tuple[Job, Task | None]:
        """Return the job and task that a user named. The task is `None` for a whole array."""
        job = self.job(ref.job)
        if job.spec.array is not None:
            return job, None if ref.task is None else self.task(job, ref.task)
        if ref.task is not None:
            raise NotFound(f"job {job.id} is not an array, so there is no task {ref}")
        return job, self.task(job, 0)
