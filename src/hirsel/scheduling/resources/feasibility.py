"""This module says which nodes belong to the pool, and which of them a job may use."""

from __future__ import annotations

from collections.abc import Mapping

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.scheduling.resources.capacity import is_allowed
from hirsel.scheduling.resources.keeper_revisions import keeper_is_able
from hirsel.scheduling.resources.ledger import NodeLedger


def is_member(node: NodeLedger) -> bool:
    return not node.record.removed and not node.record.info.bystander


def members(ledgers: Mapping[str, NodeLedger]) -> list[NodeLedger]:
    return [node for node in ledgers.values() if is_member(node)]


def candidates(ledgers: Mapping[str, NodeLedger], needs: ResourceRequest) -> list[NodeLedger]:
    """Return the nodes that a job may use now."""
    nodes = [node for node in members(ledgers) if is_wanted(node, needs) and node.id not in needs.avoid]
    if needs.needs_dvm or needs.keeper or needs.container:
        able = [node for node in nodes if _has_the_software(node, needs)]
        lacking = any(node.in_service and not _has_the_software(node, needs) for node in nodes)
        nodes = [] if needs.each_node and lacking else able
    if needs.each_node:
        # A node that is only briefly away must not be left out without a word.
        nodes = [node for node in nodes if node.in_service]
        return [] if any(node.obstacle for node in nodes) else nodes
    return [node for node in nodes if not node.obstacle]


def node_conditions(needs: ResourceRequest) -> tuple[object, ...]:
    """Return all that `candidates` reads of a request."""
    return (
        needs.on,
        needs.exclude,
        needs.avoid,
        needs.each_node,
        needs.needs_dvm,
        needs.keeper,
        needs.container,
    )


def is_open(node: NodeLedger, needs: ResourceRequest) -> bool:
    usable = is_member(node) and not node.obstacle and node.id not in needs.avoid
    return usable and is_wanted(node, needs) and _has_the_software(node, needs)


def is_wanted(node: NodeLedger, needs: ResourceRequest) -> bool:
    """Say whether a node meets `--on`, and no term of `--exclude`."""
    info = node.record.info
    if needs.exclude and any(is_allowed(info, (term,)) for term in needs.exclude):
        return False
    return is_allowed(info, needs.on)


def could_serve(node: NodeLedger, needs: ResourceRequest) -> bool:
    """Say whether the job may count on a node, if perhaps not at this moment."""
    return node.in_service and is_wanted(node, needs) and _has_the_software(node, needs)


def _has_the_software(node: NodeLedger, needs: ResourceRequest) -> bool:
    if needs.container and not node.record.info.container_runtime:
        return False
    return (node.record.info.prrte or not needs.needs_dvm) and keeper_is_able(node.record.info, needs)
