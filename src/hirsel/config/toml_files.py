"""This module reads the TOML config into its tables, and says what is wrong with one that does not parse."""

from __future__ import annotations

import re
from typing import Any

from hirsel.config.files import read_text
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.limits import MAX_CONFIG_BYTES
from hirsel.model.text import quoted

_TABLES = ("node", "monitors", "pool", "job", "offerings", "kubernetes", "quotas", "slurm")


def read_config(path: str) -> dict[str, dict[str, Any]]:
    """Return the config's tables, with keys in lower case and `_` for `-`."""
    import tomllib

    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadRequest(f"{path} is not valid TOML: {error}{_hint(str(error), text)}") from None
    except (RecursionError, ValueError):
        raise BadRequest(f"{path} is nested too deeply, or holds too long a number") from None
    tables = plain_keys(document, path)
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise BadRequest(f"{path}: {quoted(name)} must be under a heading: [node], [pool] or [job]")
        if name not in _TABLES:
            raise BadRequest(f"{path}: unknown table {quoted(name)}{did_you_mean(name, _TABLES)}")
    # The keys under these two are names, in which a dash stays a dash.
    return {
        name: table if name in ("offerings", "quotas") else plain_keys(table, path)
        for name, table in tables.items()
    }


def _hint(message: str, text: str) -> str:
    if place := re.search(r"at line ([0-9]+), column ([0-9]+)\)$", message):
        char = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not char.isprintable():  # such as a no-break space, pasted from a web page
            return f"; there is an invisible character there, {quoted(char)}, so type the line again"
    if message.startswith(("Invalid value", "Expected newline")):
        return '; text needs straight double quotes, as in "10GB"'
    return ""


def plain_keys(table: dict[str, Any], path: str) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in plain:
            raise BadRequest(f"{path}: {quoted(name)} is set twice, in two spellings")
        # TOML has types of its own for an unquoted 01:30:00 or 2026-01-31.
        plain[name] = value.isoformat() if hasattr(value, "isoformat") else value
    return plain
