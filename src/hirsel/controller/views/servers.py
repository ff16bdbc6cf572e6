"""This view says where a job's server is."""

from __future__ import annotations

from typing import Any

from hirsel.controller.controller import Controller
from hirsel.model.addresses import format_address, parse_address
from hirsel.model.records import Task


def server_view(controller: Controller, task: Task) -> dict[str, Any] | None:
    """Return the node and the port of rank 0, while that runs."""
    if not task.under_way or (rank := task.attempt.ranks[0]).server_port is None or rank.exit:
        return None
    info = controller.view.nodes[rank.place.node].record.info
    host = info.address or parse_address(controller.address or "127.0.0.1", "the pool's address")[0]
    return {"node": info.name, "address": format_address(host, rank.server_port), "port": rank.server_port}
