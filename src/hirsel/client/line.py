"""This module sends a client's requests to the controller."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock
from collections.abc import Callable, Iterator
from typing import Any

from hirsel.client.endpoints import OfflineEndpoint
from hirsel.client.http import REQUEST_TIMEOUT, Connection
from hirsel.client.launch import launch
from hirsel.client.location import BetweenAllocations, Location, NotRunning
from hirsel.model.errors import BadRequest, Moved, NotFound, Unavailable

LONG_POLL = 15.0
_SUBMIT_TIMEOUT = 30.0
_FILTERS = ("user", "name", "node")
_IMPLICIT_FIELDS = ("limits", "niceness", "commit")


def is_unknown_route(error: NotFound) -> bool:
    """Say whether the controller lacks the route itself, as one of an earlier release may."""
    return str(error).startswith("there is no route")


class Line:
    """A line is a client's connection pool. It can start the controller, and outlasts its restart."""

    def __init__(self, pool: str | os.PathLike[str] | None) -> None:
        self.location = Location(pool)
        self.on_notice: Callable[[str], None] = lambda text: None
        """This is called when the controller is lost, and when it is found again."""
        self.within_job = False
        """Within a job `persist` starts no controller, since one that it started would end with the job."""
        self.told_of_down = False
        """A `DownWatch` sets this once the controller has said that it goes down for good."""
        self._idle: list[Connection] = []
        self._pid, self._launching = os.getpid(), allocate_lock()
        self._found = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Line, (self.location.spelled(),)

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def submit(self, body: dict[str, Any]) -> tuple[str, list[str]]:
        """Return the new job's id, and warnings. The body's token makes it safe to send again."""
        if body.get("options", {}).get("snapshot") is True and "snapshot" not in body:
            from hirsel.client.snapshots import submit_with_snapshot

            return submit_with_snapshot(self, body)
        try:
            answer = self.persist("POST", "/v1/jobs", body, time.monotonic() + _SUBMIT_TIMEOUT)
        except BadRequest as error:
            # A controller of an earlier release starts jobs without these, which the user never asked for.
            for field in body.keys() & _IMPLICIT_FIELDS:
                if str(error).startswith(f"unknown option {field!r}"):
                    return self.submit({name: body[name] for name in body if name not in _IMPLICIT_FIELDS})
            raise
        return answer["id"], answer["warnings"]

    def progress(
        self, ids: list[str] | None, timeout: float | None = None, every: float = LONG_POLL
    ) -> Iterator[dict[str, Any]]:
        """Yield counts of tasks until these jobs (or all, for `None`) have ended, or raise `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        body: dict[str, Any] = {"jobs": ids, "all": ids is None}
        while True:
            wait = every if deadline is None else max(0.0, min(every, deadline - time.monotonic()))
            answer = self.persist("POST", "/v1/wait", body | {"wait": wait}, deadline)
            yield answer
            if answer["done"]:
                return
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"still unfinished after {timeout:g} s")
            body["since"] = answer.get("since")

    def pages(self, path: str, filters: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield every job of a listing. Each page is fetched only when it is needed."""
        after = filters.get("after")
        while True:
            page = self.request("GET", path, filters | {"after": after})
            if "filters" not in page and (unknown := [x for x in _FILTERS if filters.get(x) is not None]):
                raise BadRequest(
                    f"the pool's controller is of an earlier release, which cannot find jobs by {unknown[0]}"
                )
            yield from page["jobs"]
            if (after := page["next"]) is None:
                return

    def reach(self, start: bool, before_starting: Callable[[], object] = lambda: None) -> None:
        """Make sure that the pool is there, if need be by starting it."""
        try:
            self._idle.append(Connection(self.location))
        except NotRunning as error:
            from hirsel.slurm.allocation import Allocation

            between = isinstance(error, BetweenAllocations)
            if start and not self.location.named and (not between or Allocation.here()):
                before_starting()
                self._launch()
            elif not between:
                raise
        self._found = True

    def _launch(self) -> None:
        assert self.location.home is not None
        with self._launching:  # or each of a forward's threads would start a process of its own
            self.close()
            launch(self.location.home, {})

    def request(
        self, method: str, path: str, body: Any = None, timeout: float | None = REQUEST_TIMEOUT
    ) -> Any:
        deadline = None
        while True:
            connection = self._connection()
            self._found = True
            try:
                answer = connection.request(method, path, body, timeout)
            except Moved:
                connection.close()
                if time.monotonic() > (deadline := deadline or time.monotonic() + REQUEST_TIMEOUT):
                    raise
                time.sleep(0.1)
            except BaseException:
                connection.close()
                raise
            else:
                self._idle.append(connection)
                return answer

    def persist(self, method: str, path: str, body: Any = None, deadline: float | None = None) -> Any:
        """Make a call that is safe to repeat, and repeat it while the controller is away.

        A pool that crashed is started again. One that was brought down, or never answered, is an error.
        """
        lost, pause = False, 0.05
        while True:
            try:
                answer = self.request(method, path, body)
            except Unavailable as error:
                if self.told_of_down:
                    raise Unavailable("the pool was brought down with `hirsel down`") from None
                fate = self.location.fate() if isinstance(error, NotRunning) and not self.within_job else None
                late = deadline is not None and time.monotonic() > deadline
                if fate != "crashed" and (fate == "down" or late or not (self._found or self.within_job)):
                    raise
                if not lost:
                    self.on_notice("lost the controller; jobs run on, and this waits for it")
                lost = True
                time.sleep(pause := min(pause * 2, 1.0))
                if fate == self.location.fate() == "crashed":
                    self._launch()
            else:
                if lost:
                    self.on_notice("reconnected")
                return answer

    def _connection(self) -> Connection:
        if self._pid != os.getpid():  # those are the parent's
            self._pid, self._idle, self._launching = os.getpid(), [], allocate_lock()
        while connection := self._take_idle():
            if not connection.broken:
                return connection
            connection.close()
        try:
            return Connection(self.location)
        except BetweenAllocations:
            assert self.location.home is not None
            return Connection(OfflineEndpoint(self.location.home))
