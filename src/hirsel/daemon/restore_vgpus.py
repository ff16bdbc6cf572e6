"""This module remakes a node's leased vGPUs from its journal, with or without an agent or a controller."""

from __future__ import annotations

import asyncio
import contextlib
import os

from hirsel.client.http import Connection
from hirsel.client.launch import is_running, own_endpoint
from hirsel.config.settings import load_settings
from hirsel.home.files import read_json, try_lock
from hirsel.home.layout import Home
from hirsel.home.prepare import node_id
from hirsel.home.records import saved_flags
from hirsel.node.probe import Probe
from hirsel.node.reconciler import DeviceReconciler


def restore_vgpus(home: Home, config: str | None) -> dict[str, str | None]:
    """Restore them. The journal has one writer, so a running agent is asked, and a starting one waits."""
    if not read_json(home.device_journal):
        return {}
    while (lock := try_lock(home.daemon_lock)) is None:
        if is_running(home):
            with contextlib.closing(Connection(own_endpoint(home))) as connection:
                return dict(connection.request("POST", "/v1/own-node/restore", {}, None))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, lock)
        flags = saved_flags(home) | ({"config": config} if config else {})
        settings = load_settings(flags)
        probe = Probe(settings.devices, node_id(home), folder=home.host)
        cleanup.callback(probe.close)
        return asyncio.run(DeviceReconciler(home, settings.node, probe).restore())
