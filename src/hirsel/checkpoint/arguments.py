"""These functions check the arguments that a program passes in."""

from __future__ import annotations

import numbers
import os
from collections.abc import MutableMapping
from typing import Any

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted
from hirsel.model.units import parse_duration

Path = str | os.PathLike[str]


def checked_state(state: object) -> MutableMapping[Any, Any]:
    if not isinstance(state, MutableMapping):
        raise BadRequest(f"the state is a dict, such as {{'model': model}}; not {type(state).__name__}")
    return state


def checked_path(path: Path | None) -> str:
    if path is None and not (path := os.environ.get("HIRSEL_CHECKPOINT_DIR")):
        raise BadRequest("checkpoints need a folder: pass path=, or set HIRSEL_CHECKPOINT_DIR")
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise BadRequest(f"path {quoted(path)} is not the name of a folder")
    if "://" in text:
        raise BadRequest(f"path {quoted(text)} is a URL; checkpoints need a mounted file system")
    return os.path.abspath(os.path.expanduser(text))  # the program may change its directory later


def checked_count(value: object, what: str, lowest: int, highest: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not lowest <= int(value) <= highest
    ):
        raise BadRequest(f"{what} {quoted(value)} is not a whole number from {lowest:,} to {highest:,}")
    return int(value)


def checked_timeout(value: object) -> float:
    if (seconds := parse_duration(value, "timeout")) < 1:
        raise BadRequest(f"timeout {quoted(value)} is less than a second")
    return seconds
