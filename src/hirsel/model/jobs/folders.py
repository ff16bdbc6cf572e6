"""This module names the folders of a job's logs and default checkpoints.

A store that is lost or goes back in time could give an id again, so a name also holds the job's tag, which is
random. Jobs that were submitted before there were tags have an empty one, and are known by their id alone.
"""

from __future__ import annotations

import re

_NAME = re.compile(r"([0-9]{1,18})(?:-([0-9a-f]{12}))?")


def job_folder(job: int, tag: str) -> str:
    return f"{job}-{tag}" if tag else str(job)


def job_of_folder(name: str) -> tuple[int, str] | None:
    """Return the id and the tag in a folder's name, or `None` if it is not the name of a job's folder."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), match[2] or "") if match else None
