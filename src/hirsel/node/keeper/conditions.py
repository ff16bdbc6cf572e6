"""This module works out how a rank's limits and niceness must differ from the keeper's own."""

from __future__ import annotations

import os
import resource
from functools import lru_cache
from typing import NamedTuple

from hirsel.home.rlimits import get_limit
from hirsel.model.jobs.rlimits import RESOURCES, UNLIMITED, SoftLimits
from hirsel.model.units import MIB
from hirsel.node.inheritance import least_niceness

_LEAST_FOR_THE_KEEPER = {
    resource.RLIMIT_CPU: UNLIMITED,
    resource.RLIMIT_AS: UNLIMITED,
    resource.RLIMIT_DATA: UNLIMITED,
    resource.RLIMIT_FSIZE: UNLIMITED,
    resource.RLIMIT_STACK: 4 * MIB,
}
"""Below these values, a limit could harm the keeper even in the moment that it takes to start a rank."""


class LimitChange(NamedTuple):
    """This is one soft limit that a rank is to have, beside the keeper's own limits."""

    resource: int
    wanted: int
    soft: int
    hard: int


class Conditions(NamedTuple):
    """These are the settings in which a new process differs from the keeper."""

    limits: tuple[LimitChange, ...] = ()
    niceness: int | None = None
    safe_for_keeper: bool = True
    """The keeper can take them on while it starts the process, and then undo them."""


@lru_cache(maxsize=64)
def conditions_for(limits: SoftLimits, niceness: int | None) -> Conditions:
    """Return the nearest to the submitter's limits and niceness that this keeper is allowed to give."""
    changes = []
    for name, wanted in limits:
        if (number := RESOURCES.get(name)) is not None:
            soft, hard = get_limit(number)
            if min(wanted, hard) != soft:
                changes.append(LimitChange(number, min(wanted, hard), soft, hard))
    own = os.getpriority(os.PRIO_PROCESS, 0)
    niceness = own if niceness is None else max(niceness, least_niceness())
    safe = all(each.wanted >= min(each.soft, _LEAST_FOR_THE_KEEPER.get(each.resource, 0)) for each in changes)
    return Conditions(tuple(changes), None if niceness == own else niceness, safe and niceness == own)
