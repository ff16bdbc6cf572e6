"""This module makes tags, and finds the folders that jobs have left on a node."""

from __future__ import annotations

import os

from hirsel.model.jobs.folders import job_of_folder


def new_tag() -> str:
    return os.urandom(6).hex()


def job_folders(parent: str) -> dict[str, int]:
    """Return the id of each job's folder in `parent`, by its name."""
    try:
        names = os.listdir(parent)
    except OSError:
        return {}
    return {name: found[0] for name in names if (found := job_of_folder(name))}
