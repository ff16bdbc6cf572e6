"""This module keeps a job from a keeper that is too old for an option which the job names."""

from __future__ import annotations

from collections.abc import Iterable

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import NodeInfo
from hirsel.model.text import first_of


def keeper_is_able(info: NodeInfo, needs: ResourceRequest) -> bool:
    """Say whether the keeper that would start the job on this node honours all of its options."""
    return needs.keeper is None or (
        info.older_keepers.get(needs.keeper.user, info.revision) >= needs.keeper.revision
    )


def why_kept_from(infos: Iterable[NodeInfo], needs: ResourceRequest) -> str | None:
    """Say which of these nodes the job is kept from, and until when."""
    if needs.keeper is None or not (unable := [info for info in infos if not keeper_is_able(info, needs)]):
        return None
    behind = [info.name for info in unable if info.revision < needs.keeper.revision]
    busy = [info.name for info in unable if info.name not in behind]
    causes = [f"Hirsel on {first_of(behind, 5)} must be upgraded"] if behind else []
    if busy:
        causes.append(f"the keeper on {first_of(busy, 5)} is replaced only once its jobs have ended")
    return f"{needs.keeper.option} needs a keeper of a newer release: {', and '.join(causes)}"
