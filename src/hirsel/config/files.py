"""This module reads text files as people really save them: with a BOM, with CRLF, or as UTF-16."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.limits import MAX_CONFIG_BYTES, MAX_REQUEST_BYTES
from hirsel.model.text import quoted, quoted_path
from hirsel.model.units import format_size

_TABLES = ("node", "monitors", "pool", "job", "offerings", "kubernetes", "quotas", "slurm")


def read_text(path: str, limit: int) -> str:
    """Return a file's text with plain newlines. Bytes that are not UTF-8 are kept, as surrogates."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadRequest(f"cannot read {quoted_path(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise BadRequest(f"{path} is larger than the limit of {format_size(limit)}")
    # A name with a byte order is a guess from NUL bytes, which `find -print0` writes too. Trust only a BOM.
    encoding = "utf-8" if (found := json.detect_encoding(data)).endswith(("-le", "-be")) else found
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeDecodeError:
        raise BadRequest(f"{path} begins like {encoding.upper()} but is not; save it as UTF-8") from None
    if "\0" in text:
        raise BadRequest(f"{path} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str) -> list[str]:
    """Return a file's lines for `--each-line`, without blank ones and the spaces that end one."""
    lines = [line.rstrip(" ") for line in read_text(path, MAX_REQUEST_BYTES).split("\n") if line.strip()]
    if not lines:
        raise BadRequest(f"--each-line {quoted_path(path)} has no lines")
    return lines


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
