"""A size may be met by a share or by a MIG instance. This module keeps a Kubernetes resource to one kind.

A pod may get any of a resource's slots together, and CUDA cannot use a card together with an instance.
"""

from __future__ import annotations

from dataclasses import replace

from hirsel.model.jobs.spec import GpuRequest
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def of_one_kind(
    state: PoolState, event: events.LeaseRequested, gpu: GpuRequest, capacities: list[Capacity]
) -> tuple[list[Capacity], str | None]:
    """Leave each node only the resource's kind of room. Also name that kind, if the other one has room.

    A resource keeps the kind that it has on sound cards. Otherwise it takes shares, which waste nothing,
    unless instances give more of the slots that it wants.
    """
    kept, only = [], None
    for capacity in capacities:
        shares = replace(capacity, cards=[x for x in capacity.cards if not x.instance], partitioners=[])
        instances = replace(capacity, cards=[x for x in capacity.cards if x.instance])
        if kinds := _kinds_held(state.nodes[capacity.info.id], event):
            as_shares = "share" in kinds
        else:
            as_shares = shares.count(gpu) >= min(instances.count(gpu), event.wanted or event.times)
        kept.append(shares if as_shares else instances)
        if (instances if as_shares else shares).count(gpu):
            only = "shares" if as_shares else "MIG instances"
    return kept, only


def _kinds_held(node: NodeLedger, event: events.LeaseRequested) -> set[str]:
    """Return the kinds that the resource has on cards that can still give them."""
    sound = {(card.uuid, "share" if card.undivided else "mig") for card in node.record.cards if card.healthy}
    return {
        each.kind
        for lease in node.loans.values()
        if (lease.kind, lease.holder, lease.offering) == (event.kind, event.holder, event.offering)
        and lease.state != "returning"
        for each in lease.leases
        if (each.card_uuid, each.kind) in sound
    }
