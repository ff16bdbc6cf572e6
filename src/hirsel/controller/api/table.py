"""The routes that a running pool and the clerk of a Slurm pool answer alike."""

from __future__ import annotations

from hirsel.controller.api.jobs import JobRoutes
from hirsel.controller.api.leases import LeaseRoutes
from hirsel.controller.api.monitoring import WatchRoutes
from hirsel.controller.api.output import OutputRoutes
from hirsel.controller.api.pool import PoolRoutes
from hirsel.controller.api.signals import SignalRoutes
from hirsel.controller.api.wait import WaitRoutes
from hirsel.controller.controller import Controller
from hirsel.transport.http_server import Route


def common_routes(controller: Controller) -> list[Route]:
    """They are tried in order, so the busiest come first."""
    parts = (JobRoutes, OutputRoutes, WaitRoutes, LeaseRoutes, WatchRoutes, PoolRoutes, SignalRoutes)
    return [route for part in parts for route in part(controller).routes()]
