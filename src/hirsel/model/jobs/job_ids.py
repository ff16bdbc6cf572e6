"""This module reads how users name a job (`12`) or one task of an array (`12.7`)."""

from __future__ import annotations

import re
from typing import NamedTuple

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted


class Ref(NamedTuple):
    job: int
    task: int | None = None

    def __str__(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}.{self.task}"


def parse_ref(value: object) -> Ref:
    match = re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", str(value).strip())
    if not match:
        raise BadRequest(f"{quoted(value)} is not a job id; ids look like 12, or 12.7 for a task of an array")
    return Ref(int(match[1]), int(match[2]) if match[2] else None)
