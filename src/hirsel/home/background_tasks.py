"""This module runs asyncio tasks in the background."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundTasks:
    """This keeps each task alive until it ends, since an event loop holds its tasks only weakly."""

    def __init__(self) -> None:
        self.unfinished: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self.unfinished.add(task)
        task.add_done_callback(self.unfinished.discard)
        return task

    async def see_through(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await the coroutine, which runs to its end even if the caller is cancelled."""
        return await asyncio.shield(self.start(coroutine))
