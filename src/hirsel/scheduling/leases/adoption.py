"""A node keeps its leases on disk, so a store that went back in time takes them from there.

Otherwise a card or an instance that a pod has leased since the backup would be given out a second time.
"""

from __future__ import annotations

from hirsel.scheduling.leases.transitions import delete_lease, save_lease
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def adopt_leases(state: PoolState, node: NodeLedger, event: events.Joined) -> None:
    """Enter the leases that the store has missed, and drop those that were given back meanwhile."""
    reported = {lease.id: lease for lease in event.leases if lease.node == node.id}
    for id in node.loans.keys() - reported.keys() if event.has_no_other_leases else ():
        delete_lease(state, node.loans[id])
    for lease in reported.values():
        stored = state.loans.get(lease.id)
        if stored is None or (stored.node == node.id and stored.version < lease.version):
            save_lease(state, lease)
