"""This module makes the scheduler and the workers of a `PoolCluster`.

Apart from `PoolCluster`'s overrides, it holds this package's every use of a name that Dask does not document.
A test in `tests/functions` fails when one of those disappears.
"""

from __future__ import annotations

import contextvars
import logging
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from dask.task_spec import Task
from distributed import Scheduler, Worker, rpc
from distributed.comm import Comm, connect
from distributed.core import Status
from distributed.deploy import Cluster
from distributed.node import ServerNode
from distributed.scheduler import TaskState
from distributed.utils import silence_logging_cmgr, thread_state

__all__ = ["Cluster", "ClusterScheduler", "ClusterWorker", "Status", "only_warnings", "outside_dask"]

_CONNECT_TIMEOUT = 20
_LONG_QUEUE, _GATHER_DELAY = 16, 0.1
"""While so many tasks wait, the client is told of results only this often, and so fetches many at once."""


def only_warnings() -> AbstractContextManager[None]:
    """Keep Dask's chatter from the caller's terminal, as its `LocalCluster` does."""
    return silence_logging_cmgr(logging.WARNING)


class _OwnContext(threading.local):
    def __init__(self) -> None:
        self.context = contextvars.Context()


_own = _OwnContext()


def outside_dask(function: Callable[..., bytes], *args: Any) -> bytes:
    """Call a function that cannot tell that it is a task, so that its own Dask graphs are computed here.

    By its version, Dask marks a task in a context variable or in the thread's state.
    """
    hidden = dict(vars(thread_state))
    vars(thread_state).clear()
    try:
        return _own.context.run(function, *args)
    finally:
        vars(thread_state).update(hidden)


class _WithoutHttp(ServerNode):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start nothing, because Dask's HTTP port asks for no credentials, even under TLS."""


class ClusterWorker(_WithoutHttp, Worker):
    """A Dask worker that reports each task's end at once, since its next task may wait for that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, dashboard=False, **kwargs)
        self.batched_stream.interval = 0


class ClusterScheduler(_WithoutHttp, Scheduler):
    """A Dask scheduler whose workers may be preempted, and may never come."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(protocol="tls", port=0, dashboard=False, **kwargs)
        # The pool judges whether a node is lost. Dask would evict a worker whose task holds the GIL for long.
        self.periodic_callbacks.pop("worker-ttl", None)
        self.on_join: Callable[[str], None] = lambda name: None
        self.on_leave: Callable[[str], None] = lambda name: None
        self._may_start: Callable[[Any], bool] | None = None
        self._interrupted: dict[str, list[Any]] = {}
        """This holds, by a worker's name, the keys of the tasks that it had when it was last lost."""

    def new_rpc(self) -> rpc:
        return rpc(self.address, connection_args=self.connection_args)

    def addresses(self) -> list[str]:
        return [listener.contact_address for listener in self.listeners]

    def start_tasks_singly(self, may_start: Callable[[Any], bool]) -> None:
        """Give a task to a worker only when a thread is free for it, and run it only if `may_start(key)`."""
        self._may_start, self.WORKER_SATURATION = may_start, 1.0
        self.periodic_callbacks.pop("stealing", None)

    def is_rootish(self, ts: TaskState) -> bool:
        """Say whether a task waits here for a free thread, and not in a worker's own queue."""
        return self._may_start is not None or super().is_rootish(ts)

    def _task_to_msg(self, ts: TaskState) -> dict[str, Any]:
        if self._may_start:
            if not self._may_start(ts.key):
                ts.run_spec = Task(ts.key, bytes)
            for stream in self.client_comms.values():
                stream.interval = _GATHER_DELAY if len(self.queued) > _LONG_QUEUE else 0
        return super()._task_to_msg(ts)

    async def add_worker(self, comm: Comm, *, address: str, name: str, **kwargs: Any) -> None:
        """Refuse a worker that cannot be connected to, whose results would be awaited for ever."""
        try:
            await (await connect(address, _CONNECT_TIMEOUT, **self.connection_args)).close()
        except OSError:
            message = f"the caller's machine cannot connect to this worker at {address}; is there a firewall?"
            await comm.write({"status": "error", "message": message, "time": time.time()})
            return
        await self.evict(name)  # its job was requeued from a node that fell silent
        self.on_join(name)
        await super().add_worker(comm, address=address, name=name, **kwargs)

    async def handle_worker(self, comm: Comm, worker: str) -> None:
        if self._may_start:
            self.stream_comms[worker].interval = 0
        await super().handle_worker(comm, worker)

    async def remove_worker(self, address: str, **kwargs: Any) -> Any:
        if (worker := self.workers.get(address)) is not None:
            self._interrupted[str(worker.name)] = [task.key for task in worker.processing]
            self.on_leave(str(worker.name))
        return await super().remove_worker(address, **kwargs)

    async def evict(self, name: str) -> None:
        """Drop the worker of this name, if there is one, so that its tasks run elsewhere."""
        if address := self.aliases.get(name):
            stream = self.stream_comms[address]
            await self.remove_worker(address, stimulus_id=f"evict-{time.time()}")
            stream.abort()  # a silent node would never close it

    def excuse(self, name: str) -> None:
        """Stop counting a worker's loss against its tasks, which Dask would give up on at the fourth."""
        for key in self._interrupted.pop(name, ()):
            if (task := self.tasks.get(key)) and task.suspicious:
                task.suspicious -= 1

    def fail_waiting(self, error: Exception) -> None:
        """End every task that waits for a worker with this error."""
        stimulus, pickled = f"no-workers-{time.time()}", pickle.dumps(error)
        for task in [*self.unrunnable, *self.queued]:
            if task.state in ("no-worker", "queued"):
                following = self.transition(task.key, "erred", stimulus, exception=pickled, cause=task.key)
                self.transitions(following, stimulus)
