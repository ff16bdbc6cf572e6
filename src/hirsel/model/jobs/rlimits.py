"""This module names the resource limits that a job takes from its submitter, and checks them."""

from __future__ import annotations

import resource
from typing import Any

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.text import quoted

UNLIMITED = 2**63 - 1
SoftLimits = tuple[tuple[str, int], ...]

_NAMES = "as core cpu data fsize msgqueue nice nofile nproc rss rtprio rttime sigpending stack"
RESOURCES: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in _NAMES.split()}
"""The names are those of `prlimit`. A job's `memlock` is the hard limit, and `locks` marks its processes."""


def parse_limits(given: dict[str, Any]) -> SoftLimits:
    """Check the `limits` of a submission, in which null stands for no limit."""
    for name, value in given.items():
        if name not in RESOURCES:
            raise BadRequest(f"unknown resource limit {quoted(name)}{did_you_mean(name, RESOURCES)}")
        if value is not None and (type(value) is not int or not 0 <= value <= UNLIMITED):
            raise BadRequest(
                f"the limit {name} must be null or a whole number from 0 up, not {quoted(value)}"
            )
    return tuple((name, UNLIMITED if value is None else value) for name, value in given.items())
