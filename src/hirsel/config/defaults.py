"""A user's own defaults for job options, from the `[job]` table of their config."""

from __future__ import annotations

import os
from typing import Any

from hirsel.home.layout import default_config_path
from hirsel.model.errors import BadRequest

_GANG = ("ranks", "nodes", "each_node")


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    path = default_config_path(os.environ)
    if not os.path.exists(path):
        return options
    from hirsel.config.files import read_config

    defaults = read_config(path).get("job", {})
    if defaults:
        check_defaults(defaults, path)
    # A default must give way to whatever it would contradict, not only to the same option.
    overruled = list(_GANG) if any(options.get(name) for name in _GANG) else []
    if "gpu" in options and str(defaults.get("device_policy")).lower().replace("_", "-") == "cpu-only":
        overruled.append("device_policy")
    return {name: value for name, value in defaults.items() if name not in overruled} | options


def check_defaults(defaults: dict[str, Any], path: str) -> None:
    from hirsel.model.options import build_spec

    try:
        for name in ("time", "grace", "mem"):
            require_unit(defaults, name)
        build_spec(defaults, "job")
    except BadRequest as error:
        raise BadRequest(f"{path}: [job] {error}") from None


def require_unit(table: dict[str, Any], name: str) -> None:
    """Make a bare number text, so that it is refused for want of a unit and not read as bytes."""
    if isinstance(table.get(name), int | float):
        table[name] = str(table[name])
