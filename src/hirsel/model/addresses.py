"""This module reads network addresses as people write them."""

from __future__ import annotations

import re

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

DEFAULT_PORT = 7711


def parse_address(value: object, what: str) -> tuple[str, int]:
    """Parse `HOST:PORT`, `[::1]:PORT`, `HOST`, or `:PORT` or `PORT` for every interface."""
    text = str(value).strip()
    text = ":" + text if text.isdigit() else text
    match = re.fullmatch(
        r"(?:\[([0-9a-fA-F:.]+)\]|((?:[-\w]{1,63}\.?){0,8}+))(?::([0-9]{1,5}))?", text, re.ASCII
    )
    if not text or isinstance(value, bool) or not match or int(match[3] or 0) > 65535:
        raise BadRequest(f"{what} {quoted(value)} is not an address; write it like 0.0.0.0:{DEFAULT_PORT}")
    return match[1] or match[2] or "0.0.0.0", int(match[3] or DEFAULT_PORT)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
