"""This module checks what a submission says of its code and of its variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted


def parse_commit(value: object) -> str | None:
    if value is None or (isinstance(value, str) and re.fullmatch("(?:[0-9a-f]{40}|[0-9a-f]{64})?", value)):
        return value
    raise BadRequest(f"commit must be a whole git id, not {quoted(value)}")


def parse_variables(value: object) -> dict[str, str]:
    """Parse `--env`, which a config may also give as a table."""
    if isinstance(value, Mapping):
        words = [f"{name}={x}" if type(x) in (str, int, float) else name for name, x in value.items()]
    else:
        words = list(value) if isinstance(value, list | tuple) else [value]
    for word in words:
        if not isinstance(word, str) or word.find("=") < 1:
            raise BadRequest(f"--env {quoted(word)} must be written like NAME=VALUE")
    return dict(word.split("=", 1) for word in words)
