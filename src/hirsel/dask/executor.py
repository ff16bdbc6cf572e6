"""This module holds `PoolExecutor`, a `concurrent.futures.Executor` on a `PoolCluster`.

Dask has an executor of its own, whose futures never count as running, can be "cancelled" while they run, and
are abandoned by `shutdown(wait=False)`.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import dask
from distributed import Client, KilledWorker

from hirsel.client.pool import Pool
from hirsel.dask import at_exit, calls
from hirsel.dask.cluster import MOST_WORKERS, PoolAdaptive, PoolCluster
from hirsel.dask.initializer import Initializer, anchor_for
from hirsel.dask.template import MOST_THREADS, check_options
from hirsel.model.errors import BadRequest
from hirsel.model.units import parse_duration, parse_integer

P = ParamSpec("P")
T = TypeVar("T")
_ADAPT_EVERY = 0.25
_KEYWORDS = ("max_workers", "idle_timeout", "threads", "initializer", "initargs", "python", "host")


@dataclass(slots=True)
class _Call:
    key: str
    future: Future[Any] = field(default_factory=Future)
    decided: bool = False
    """Its future has been set running, or its waiters have been told that it was cancelled."""
    awaiting: asyncio.Task[None] | None = None


class _OnePerCall(PoolAdaptive):
    """This asks for a thread for each unfinished call. Dask would take a new function for a short one."""

    def __init__(self, cluster: PoolCluster, demand: Callable[[], int], **kwargs: Any) -> None:
        self._demand = demand
        super().__init__(cluster, **kwargs)

    async def target(self) -> int:
        """Never ask for fewer workers than are busy, since a dismissed one would lose its calls."""
        busy = sum(bool(worker.processing) for worker in self.cluster.scheduler.workers.values())
        return max(self._demand(), busy)


class PoolExecutor(Executor):
    """This runs calls on up to `max_workers` workers, each of which is a job with these `options`.

    A worker makes one call at a time, and gives its slice back after `idle_timeout` without one. It calls
    `initializer(*initargs)` before its first call.
    """

    def __init__(
        self,
        pool: Pool | str | os.PathLike[str] | None = None,
        *,
        max_workers: int | None = None,
        idle_timeout: str | float = "30s",
        threads: int = 1,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        most = parse_integer(8 if max_workers is None else max_workers, "max_workers", 1, MOST_WORKERS)
        idle_intervals = max(1, math.ceil(parse_duration(idle_timeout, "idle_timeout") / _ADAPT_EVERY))
        threads = parse_integer(threads, "threads", 1, MOST_THREADS)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if initializer is None and initargs:
            raise TypeError("initargs needs an initializer")
        self._anchor = None if initializer is None else anchor_for(initializer)
        setup = calls.Setup(None if initializer is None else Initializer(initializer, initargs))
        self._calls: dict[str, _Call] = {}
        """This holds each call whose future is not done."""
        self._unsent: list[tuple[_Call, calls.Packed, bytes]] = []
        self._numbers, self._lock, self._shut = itertools.count(), threading.RLock(), False
        self._outcomes: queue.SimpleQueue[tuple[_Call, bytes | BaseException] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        with ExitStack() as stack:
            self._cluster = stack.enter_context(PoolCluster(pool, threads=threads, **_checked(options)))
            self._cluster.scheduler.start_tasks_singly(self._may_start)
            self._client = Client(self._cluster, set_as_default=False)
            stack.callback(self._client.close)
            self._client.register_plugin(setup)
            self._cluster.scale(1)  # so that a request that could never fit is refused here
            self._stack = stack.pop_all()
        self._loop: Any = self._client.loop
        self._cluster.adapt(
            _OnePerCall,
            demand=lambda: math.ceil(len(self._calls) / threads),
            minimum=0,
            maximum=most,
            interval=_ADAPT_EVERY,
            wait_count=idle_intervals,
        )
        self._deliverer = threading.Thread(target=self._deliver, name="hirsel-executor", daemon=True)
        self._deliverer.start()
        at_exit.closers[self] = self._finish_at_exit

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call `fn(*args, **kwargs)`, with the arguments as they are now."""
        return self._submit_all(fn, [args], kwargs)[0]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Submit a call for each item, and yield the results in order. `chunksize` makes no difference."""
        parse_integer(chunksize, "chunksize", 1, sys.maxsize)
        if buffersize is not None:
            parse_integer(buffersize, "buffersize", 1, sys.maxsize)
        deadline = None if timeout is None else time.monotonic() + timeout
        items = zip(*iterables, strict=False)
        futures = deque(self._submit_all(fn, itertools.islice(items, buffersize), {}))

        def results() -> Iterator[T]:
            try:
                while futures:
                    futures[0].exception(None if deadline is None else deadline - time.monotonic())
                    if more := list(itertools.islice(items, 1)):
                        futures.extend(self._submit_all(fn, more, {}))
                    yield futures.popleft().result()
            finally:
                for future in reversed(futures):
                    future.cancel()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and give every slice back once those that are left have ended."""
        with self._lock:
            self._shut, left = True, list(self._calls.values())
        for call in reversed(left) if cancel_futures else ():
            call.future.cancel()
        self._outcomes.put(None)
        if wait and threading.current_thread() is not self._deliverer:
            try:
                self._closed.wait()
            except KeyboardInterrupt:
                self._abort()
                raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abort()
        self.shutdown()

    def _finish_at_exit(self) -> None:
        self.__exit__(None, getattr(sys, "last_value", None), None)

    def _abort(self) -> None:
        """End the running calls too, as Ctrl-C does those of local processes."""
        self.shutdown(wait=False, cancel_futures=True)
        for call in list(self._calls.values()):
            self._outcomes.put((call, CancelledError("the executor was interrupted")))
        self._closed.wait()

    def _submit_all(
        self, fn: Callable[..., T], all_args: Iterable[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> list[Future[T]]:
        self._check_open()
        futures, packed, function = [], [], None
        for args in all_args:
            call = _Call(f"call-{next(self._numbers)}")
            futures.append(call.future)
            try:
                function = function or calls.pack_function(fn, self._anchor)
                packed.append((call, function, calls.pack_arguments(args, kwargs, self._anchor)))
            except Exception as error:
                call.future.set_exception(error)
        with self._lock:
            self._check_open()
            for call, _, _ in packed:
                self._calls[call.key] = call
                call.future.add_done_callback(partial(self._on_done, call.key))
            if packed and not self._unsent:
                self._loop.add_callback(self._send)
            self._unsent += packed
        return futures

    def _check_open(self) -> None:
        if self._shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _on_done(self, key: str, future: Future[Any]) -> None:
        if future.cancelled():
            self._loop.add_callback(self._withdraw, key)

    # These run on the cluster's event loop.

    def _send(self) -> None:
        """Give Dask all the new calls as one graph, which costs far less than a graph for each."""
        with self._lock:
            unsent, self._unsent = self._unsent, []
        if not (unsent := [each for each in unsent if not each[0].future.done()]):
            return
        rows = [(*function, arguments) for _, function, arguments in unsent]
        keys = [call.key for call, _, _ in unsent]
        try:
            # Its advice to scatter large arguments is not for those who hold no Dask client.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
                columns = zip(*rows, strict=True)
                tasks = self._client.map(calls.run, *columns, key=keys, pure=False, fifo_timeout="0ms")
        except Exception as error:
            for call, _, _ in unsent:
                self._conclude(call, error)
            return
        for (call, _, _), task in zip(unsent, tasks, strict=True):
            call.awaiting = asyncio.create_task(self._await_outcome(call, task))

    def _may_start(self, key: str) -> bool:
        """Settle the race between `cancel` and a worker's taking the call. It is asked again after a loss."""
        if (call := self._calls.get(key)) is None:
            return False
        if not call.decided:
            call.decided = True
            call.future.set_running_or_notify_cancel()
        return call.future.running()

    def _withdraw(self, key: str) -> None:
        self._may_start(key)
        if (call := self._calls.pop(key, None)) and call.awaiting:
            call.awaiting.cancel()
            call.awaiting = None
        self._outcomes.put(None)

    async def _await_outcome(self, call: _Call, task: Any) -> None:
        try:
            self._conclude(call, await task)
        except KilledWorker as error:
            job = self._cluster._jobs.latest_ids.get(str(error.last_worker.name))
            error.add_note(f"`hirsel show {job}` says how that worker ended.")
            self._conclude(call, error)
        except Exception as error:
            self._conclude(call, error)
        finally:
            task.release()

    def _conclude(self, call: _Call, outcome: bytes | BaseException) -> None:
        call.awaiting = None
        if self._may_start(call.key):
            self._outcomes.put((call, outcome))

    # This runs in a thread of its own, so that slow callbacks and large results do not hold Dask up.

    def _deliver(self) -> None:
        try:
            while not (self._shut and not self._calls):
                if item := self._outcomes.get():
                    _set_outcome(item[0].future, item[1])
                    self._calls.pop(item[0].key, None)
                del item
        finally:
            try:
                self._stack.close()
            finally:
                at_exit.closers.pop(self, None)
                self._closed.set()


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if names := options.keys() & {"n_workers", "asynchronous"}:
        raise BadRequest(f"{min(names)}= is for a PoolCluster; an executor takes max_workers=")
    check_options(options, _KEYWORDS)
    return options


def _set_outcome(future: Future[Any], outcome: bytes | BaseException) -> None:
    if future.done():
        return
    try:
        if isinstance(outcome, BaseException):
            raise outcome
        result = calls.unpack(outcome)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
