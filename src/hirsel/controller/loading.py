"""This module builds the scheduler from the store, at a start and whenever memory must go back to it."""

from __future__ import annotations

from msgspec.structs import replace

from hirsel.config.settings import PoolSettings
from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.records import Store
from hirsel.scheduling.core import SchedulerCore, Team
from hirsel.scheduling.state.pool_state import PoolState


def load_scheduler(
    store: Store, settings: PoolSettings, own_node: str, clock: PoolClock, previous: PoolState | None
) -> SchedulerCore:
    """Return the scheduler as it is stored. On a reload, `previous` supplies the parts that never are."""
    (jobs, tasks), nodes = store.unfinished(), store.nodes()
    busy = {rank.place.node for task in tasks if task.under_way for rank in task.attempt.ranks}
    for node in nodes:
        if ("nodes", node.info.id) in store.skipped:  # its ranks must not be written off at once
            node.freeze_after = settings.requeue_after
        if node.info.local and node.info.id != own_node:  # the home has moved to this machine
            node.info = replace(node.info, controller_address="")
            node.removed = node.info.id not in busy
    gone = {node.info.id for node in nodes if node.removed}
    loans = [external for external in store.loans() if external.node not in gone]
    offerings = (*store.offerings(), *settings.offerings)
    policy, now = settings.policy, clock.now()
    quotas = (*store.quotas(), *settings.quotas)
    team = Team(policy, quotas, store.hours(now - 8 * policy.half_life), now, store.users())
    last_ticket = int(store.number("last_ticket"))
    booked, programs = store.reservations(), store.programs()
    return SchedulerCore(nodes, jobs, tasks, last_ticket, loans, offerings, team, previous, booked, programs)
