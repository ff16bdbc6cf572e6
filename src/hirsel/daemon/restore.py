"""Makes a node's leased vGPUs again from its own journal, with no agent and no controller."""

from __future__ import annotations

import asyncio

from hirsel.config.settings import load_settings
from hirsel.home.files import read_json
from hirsel.home.layout import Home
from hirsel.home.prepare import node_id
from hirsel.node.probe import Probe
from hirsel.node.steward import Steward


def restore_vgpus(home: Home, config: str | None) -> dict[str, str | None]:
    if not read_json(home.device_journal):
        return {}
    flags = (read_json(home.daemon_options) or {}).get("flags", {}) | ({"config": config} if config else {})
    settings = load_settings(flags)
    probe = Probe(settings.devices, node_id(home), folder=home.host)
    try:
        return asyncio.run(Steward(home, settings.node, probe).restore())
    finally:
        probe.close()
