"""Slurm gives each element of an array a number of its own. This module derives it, and reads it back.

The numbers stay below 2**32 where they can, since scripts use them as seeds. Lightning and JAX choose a port
by the last digits, so the strides are not round, and the same index of two arrays gets two ports.
"""

from __future__ import annotations

import re

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.text import quoted

MAX_ARRAY_SIZE = 10_000_000
"""Every index is below this."""
_SHORT_BASE, _SHORT_STRIDE, _SHORT_JOBS = 10**9, 10_619, 300_000
_LONG_BASE, _LONG_STRIDE = 10**15, MAX_ARRAY_SIZE + 619


def numeric_id(job: int, index: int | None) -> int:
    """Return `SLURM_JOB_ID` for a plain job, or for an element of an array."""
    if index is None:
        return job
    if job < _SHORT_JOBS and index < _SHORT_STRIDE:
        return _SHORT_BASE + job * _SHORT_STRIDE + index
    return _LONG_BASE + job * _LONG_STRIDE + index


def display_id(job: int, index: int | None) -> str:
    return str(job) if index is None else f"{job}_{index}"


def parse_id(text: str) -> Ref:
    """Read `7`, `7_1`, or an element's own number."""
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:_([0-9]{1,18}))?", text.strip())):
        raise BadRequest(f"Invalid job id specified: {quoted(text)}")
    number = int(match[1])
    if match[2]:
        return Ref(number, int(match[2]))
    for base, stride in ((_LONG_BASE, _LONG_STRIDE), (_SHORT_BASE, _SHORT_STRIDE)):
        if number >= base:
            return Ref(*divmod(number - base, stride))
    return Ref(number)
