"""This module reads what a home records of its daemon and its controller."""

from __future__ import annotations

from typing import Any

from hirsel.home.files import read_json
from hirsel.home.layout import Home


def saved_flags(home: Home) -> dict[str, Any]:
    """Return the flags that this machine's daemon was last started with."""
    flags: dict[str, Any] = (read_json(home.daemon_options) or {}).get("flags", {})
    return flags


def is_elsewhere(home: Home, record: dict[str, Any]) -> bool:
    """Say whether the controller's record names another machine."""
    return bool(record.get("host", home.hostname) != home.hostname)
