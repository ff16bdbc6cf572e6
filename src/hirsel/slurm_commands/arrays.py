"""This module reads `--array`, of which Slurm takes more spellings than Hirsel's own."""

from __future__ import annotations

import re

from hirsel.model.errors import BadRequest
from hirsel.model.jobs import array_indices
from hirsel.slurm_commands.site import MAX_ARRAY_SIZE


def read_array(text: str) -> tuple[str, dict[str, str]]:
    """Return the value of Hirsel's `--array`, and the variables that describe the array.

    Brackets, as `squeue` prints them, mean nothing. The `%` may follow any range, and `%0` is no limit.
    """
    limit = re.search(r"%([0-9]*)(?=[],]|$)", text)
    listed = text.replace(limit[0], "", 1) if limit else text
    ranges = [each.strip().removeprefix("[").removesuffix("]") for each in listed.rstrip(",").split(",")]
    plain = ",".join(ranges) + (limit[0] if limit and limit[1].strip("0") else "")
    runs, _ = array_indices.parse_array(plain)
    if (last := range(*runs[-1])[-1]) >= MAX_ARRAY_SIZE:
        raise BadRequest(f"indices end at {MAX_ARRAY_SIZE - 1:,}")
    values = {"COUNT": array_indices.count(runs), "MIN": runs[0][0], "MAX": last}
    values["STEP"] = runs[0][2] if len(ranges) == 1 else 1
    return plain, {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}
