"""This module does the part of `--image` and `--mount` that only the submitter's machine can."""

from __future__ import annotations

import os
from typing import Any

from hirsel.model.jobs.containers import HOST_VARIABLES, wants_container

IMAGES_SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh")
"""This runs bash or else sh, since the submitter's own shell may not be in the image."""


def with_paths(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """Expand `~`, and tell a folder that holds an image from a name in a registry."""
    changes: dict[str, Any] = {}
    if isinstance(image := options.get("image"), str) and wants_container(options):
        path = os.path.join(folder, image := os.path.expanduser(image))
        changes["image"] = path if os.path.lexists(f"{path}/bin") and os.path.isdir(f"{path}/etc") else image
    if mounts := options.get("mount"):
        words = mounts if isinstance(mounts, list | tuple) else [mounts]
        changes["mount"] = [_expanded(word) if isinstance(word, str) else word for word in words]
    return options | changes


def _expanded(mount: str) -> str:
    return ":".join(map(os.path.expanduser, mount.split(":")))


def inherited(variables: dict[str, str], options: dict[str, Any]) -> dict[str, str]:
    """Return those of the submitter's variables that the job gets."""
    if not wants_container(options):
        return variables
    return {name: value for name, value in variables.items() if not HOST_VARIABLES.fullmatch(name)}
