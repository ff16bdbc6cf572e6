"""This module fills in Slurm's patterns for file names, such as `%x-%j.out`."""

from __future__ import annotations

import re

from hirsel.model.batch.ids import numeric_id

_FIELD = re.compile(r"%%|%([0-9]{0,9})([AaJjNnstux])")
_NO_INDEX = 4294967294
_WIDEST = 10


def fill(
    pattern: str,
    *,
    job: int,
    index: int | None,
    name: str,
    user: str,
    node: str,
    node_id: int = 0,
    task: int = 0,
    step: int | None = None,
) -> str:
    """Return the file's name. Without `step`, it is that of the batch script's file."""
    if "\\" in pattern:  # as in Slurm, a backslash turns every field off
        return pattern.replace("\\", "")
    own = numeric_id(job, index)
    values: dict[str, int | str] = {
        "A": job,
        "a": _NO_INDEX if index is None else index,
        "J": own,
        "j": own,
        "N": node,
        "n": node_id,
        "s": "batch" if step is None else step,
        "t": task,
        "u": user,
        "x": name,
    }

    def filled(match: re.Match[str]) -> str:
        if not match[2]:
            return "%"
        value = values[match[2]]
        text = value if isinstance(value, str) else str(value).zfill(min(int(match[1] or 0), _WIDEST))
        return f"{text}.{step}" if match[2] == "J" and step is not None else text

    return _FIELD.sub(filled, pattern)
