"""This module decides which nodes may hold a copy of the checkpoints of a job that runs on one node."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.revisions import COPIES_REVISION
from hirsel.scheduling.placement.fit import without_gpu
from hirsel.scheduling.resources.feasibility import is_open
from hirsel.scheduling.resources.ledger import NodeLedger


def may_hold_copy(node: NodeLedger, needs: ResourceRequest) -> bool:
    """Say whether a node takes work now, and could run one of the job's ranks if it were empty."""
    if not is_open(node, needs) or node.record.info.revision < COPIES_REVISION:
        return False
    return node.total().ranks_that_fit(without_gpu(needs) if needs.gpu_optional else needs) > 0


def in_order_for(folder: bytes, nodes: Iterable[NodeLedger]) -> list[NodeLedger]:
    """Order the nodes, so that a folder's copies stay on one node, and those of many are spread."""
    return sorted(nodes, key=lambda node: hashlib.sha256(node.id.encode() + folder).digest())
