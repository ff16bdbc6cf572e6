"""This module refuses a JSON body that would take far more memory once parsed, without parsing it.

Two bytes of JSON can make an object of sixty, so the size of a request says little.
"""

from __future__ import annotations

import json

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_ARRAY_LENGTH, MAX_REQUEST_VALUES

_CHUNK = 2**18


def check_value_count(body: bytes | bytearray, has_lines: bool) -> None:
    """Count the body's values a chunk at a time. With `has_lines`, it may hold a string for each task."""
    if len(body) <= MAX_REQUEST_VALUES:
        return
    if not json.detect_encoding(body[:4]).startswith("utf-8"):
        raise BadRequest("a request this large must be in UTF-8")
    quotes = commas = others = 0
    rest = b""
    for at in range(0, len(body), _CHUNK):
        chunk = (rest + body[at : at + _CHUNK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        rest = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        commas += outside.count(b",")
        others += outside.count(b"{") + outside.count(b"[") + outside.count(b":")
        lines = min(quotes // 2, MAX_ARRAY_LENGTH) if has_lines else 0
        if others + max(0, commas - lines) > MAX_REQUEST_VALUES:
            raise BadRequest(f"the request holds more than the limit of {MAX_REQUEST_VALUES:,} JSON values")
