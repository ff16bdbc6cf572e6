"""Work that goes on in the background. An event loop holds its tasks weakly, so something must keep them."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundTasks:
    def __init__(self) -> None:
        self.unfinished: set[asyncio.Task[Any]] = set()

    def start(self, chore: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(chore)
        self.unfinished.add(task)
        task.add_done_callback(self.unfinished.discard)
        return task

    async def see_through(self, chore: Coroutine[Any, Any, T]) -> T:
        """It runs to its end even if the caller is cancelled."""
        return await asyncio.shield(self.start(chore))
