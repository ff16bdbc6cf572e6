"""The outbox delivers notifications in order, and retries those that fail."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from hirsel.controller.notifications.sender_client import answers
from hirsel.controller.notifications.wording import Message
from hirsel.controller.store.notifications import Notification, NotificationStore
from hirsel.model.jobs.notify import service_of

logger = logging.getLogger(__name__)
MAX_WAITING = 10_000
"""So many of one user's notifications may wait. Later ones are dropped."""
MAX_TRIES = 105
"""With the delays below, this is about a day."""
_FIRST_DELAY, _LONGEST_DELAY = 2.0, 900.0
_BATCH = 100
_MAX_SENDERS, _MAX_SENDERS_OF_A_USER = 8, 2


@dataclass
class _Destination:
    """The notifications that wait for one URL of one user."""

    waiting: deque[Notification] = field(default_factory=deque)
    problem: str | None = None


class Outbox:
    """The notifications that have yet to be delivered. Each URL has a queue and a task of its own."""

    def __init__(self, store: NotificationStore) -> None:
        self.store = store
        self._destinations: dict[tuple[str | None, str], _Destination] = {}
        self._new: asyncio.Queue[tuple[str | None, str]] = asyncio.Queue()
        self._counts: Counter[str | None] = Counter()
        self._of_job: Counter[tuple[int | None, str]] = Counter()
        self._senders = asyncio.Semaphore(_MAX_SENDERS)
        self._senders_of: defaultdict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_MAX_SENDERS_OF_A_USER)
        )
        self.add(stored := store.waiting())
        self._ids = itertools.count(stored[-1].id + 1 if stored else 1)

    def address(
        self, message: Message, urls: Iterable[str], user: str | None = None, job: int | None = None
    ) -> list[Notification]:
        """Return a notification for each URL, to be stored and then added."""
        if job is not None and self._counts[user] >= MAX_WAITING:
            logger.warning("job %d's notification was dropped, as %d others wait", job, MAX_WAITING)
            return []
        return [Notification(next(self._ids), url, *message, user, job) for url in urls]

    def add(self, notifications: Iterable[Notification]) -> None:
        for each in notifications:
            if (key := (each.user, each.url)) not in self._destinations:
                self._destinations[key] = _Destination()
                self._new.put_nowait(key)
            self._destinations[key].waiting.append(each)
            self._counts[each.user] += 1
            self._of_job[each.job, each.url] += 1

    def problems(self, job: int, user: str | None, urls: Iterable[str]) -> list[str]:
        """Say why a job's notifications have not been delivered yet."""
        waiting = (url for url in urls if (job, url) in self._of_job)
        problems = ((url, self._destinations[user, url].problem) for url in waiting)
        return [f"{service_of(url)} will be tried again: {problem}" for url, problem in problems if problem]

    async def deliver_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._deliver(*await self._new.get()))

    async def _deliver(self, user: str | None, url: str) -> None:
        destination, tries = self._destinations[user, url], 0
        while destination.waiting:
            async with self._senders_of[user], self._senders:
                delivered, destination.problem = await self._send(user, url, destination)
            tries = (0 if delivered else tries) + bool(destination.problem)
            if tries >= MAX_TRIES:
                logger.warning(
                    "notifications to %s of %s were given up", service_of(url), user or "the owner"
                )
                self._remove(destination, len(destination.waiting))
            elif tries:
                await asyncio.sleep(min(_FIRST_DELAY * 2 ** (tries - 1), _LONGEST_DELAY))
        del self._destinations[user, url]

    async def _send(self, user: str | None, url: str, destination: _Destination) -> tuple[int, str | None]:
        """Send one batch. Return how many were delivered, and what stopped the rest."""
        batch = [Message(x.title, x.body, x.level) for x in itertools.islice(destination.waiting, _BATCH)]
        delivered = 0
        async with contextlib.aclosing(answers(user, url, batch)) as results:
            if problem := await anext(results):
                return 0, f"the URL {problem}"
            async for problem in results:
                if problem:
                    return delivered, problem
                self._remove(destination, 1)
                delivered += 1
        return delivered, None

    def _remove(self, destination: _Destination, count: int) -> None:
        self.store.delete(removed := [destination.waiting.popleft() for _ in range(count)])
        for each in removed:
            self._counts[each.user] -= 1
            self._of_job[each.job, each.url] -= 1
            if not self._of_job[each.job, each.url]:
                del self._of_job[each.job, each.url]
