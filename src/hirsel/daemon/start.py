"""This module settles the options and starts the keeper and probe, before the slow import of Dask."""

from __future__ import annotations

import asyncio
import logging
import os
from dataclasses import replace
from typing import Any

from msgspec import structs

from hirsel.config.settings import load_settings
from hirsel.daemon.controller_lock import ControllerLock
from hirsel.daemon.local_node import LocalNode
from hirsel.daemon.readiness import Starter
from hirsel.devices.registry import check_settings
from hirsel.home.files import read_json
from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest
from hirsel.slurm.allocation import Allocation


def start(home: Home, request: dict[str, Any], starter: Starter) -> None:
    saved = read_json(home.daemon_options) or {}
    # A pool that crashed, or was only restarted, comes back as it was.
    flags = saved.get("flags", {}) | request.get("flags", {})
    settings = load_settings(flags)
    check_settings(settings.devices)
    lock = None
    if not os.path.exists(home.membership):
        flags |= {"slurm": False} if request.get("slurm") is False else {}
        allocation = Allocation.here() if flags.get("slurm", True) else None
        lock = ControllerLock(home, bool(request.get("take_over")), allocation)
        shared = settings.pool.shared if request.get("shared") is None else request["shared"]
        if allocation and shared:
            raise BadRequest("a pool inside a Slurm allocation cannot be shared")
        if shared is not None:
            from hirsel.daemon.shared_socket import settle_sharing

            settle_sharing(home, shared)
        if allocation:  # the cards are the agents' to watch
            settings = replace(settings, devices=structs.replace(settings.devices, monitors=()))
    local_node = LocalNode(home, settings, flags, starter, request.get("cores"))
    try:
        asyncio.run(_serve(local_node, lock, saved.get("listen")))
    finally:
        local_node.probe.close()


async def _serve(local_node: LocalNode, lock: ControllerLock | None, listened: str | None) -> None:
    local_node.catch_signals()
    try:
        from hirsel.transport.dask_servers import configure

        configure(local_node.node, os.path.join(local_node.home.host, "dask"))
        # A node that goes away is routine here, and a traceback to Dask.
        for name, level in (("distributed", logging.CRITICAL), ("tornado.general", logging.ERROR)):
            logging.getLogger(name).setLevel(level)
        if lock is None:
            from hirsel.daemon.worker_node import WorkerNode

            await WorkerNode(local_node).serve()
        else:
            from hirsel.daemon.controller_node import ControllerNode

            await ControllerNode(local_node, lock, listened).serve()
    finally:
        await local_node.release()
