"""Pruning deletes old jobs and the pool's logs of them. It never touches checkpoints or `--output` files."""

from __future__ import annotations

import asyncio
import contextlib

from hirsel.controller.controller import Controller
from hirsel.home.logs import forget_logs
from hirsel.model.errors import StoreFailed
from hirsel.model.messages import Forget

_BATCH = 100
_PRUNE_INTERVAL = 60.0


async def prune(controller: Controller, older_than: float | None, spare_recent: float) -> int:
    settings, store, now = controller.settings, controller.store, controller.clock.now()
    ended_before = controller.clock.ago(settings.keep_for) if older_than is None else now - older_than
    pruned = 0
    controller.flush()
    while jobs := store.prunable(ended_before, settings.keep_jobs, now - spare_recent, _BATCH):
        store.delete(jobs)
        pruned += len(jobs)
        await asyncio.sleep(0)
        controller.flush()
    for _ in store.database.shrink():
        await asyncio.sleep(0)
    for node in list(controller.view.nodes):
        if node in controller.sessions.by_node:
            if forgotten := store.take_forgotten(node):
                controller.order(node, Forget(forgotten))
        elif (logs := controller.shared_logs(node)) and (forgotten := store.take_forgotten(node)):
            await asyncio.to_thread(forget_logs, logs, forgotten)
    return pruned


async def keep_tidy(controller: Controller) -> None:
    pause = 0.5
    while True:
        await asyncio.sleep(pause)
        pause = min(_PRUNE_INTERVAL, max(controller.settings.keep_for, 1.0))
        controller.store.database.keep_reserve()
        with contextlib.suppress(StoreFailed):
            await prune(controller, None, spare_recent=5.0)  # someone may still be reading how it ended
