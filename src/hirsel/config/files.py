"""This module reads text files as people really save them: with a BOM, with CRLF, or as UTF-16."""

from __future__ import annotations

import json
import sys

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_REQUEST_BYTES
from hirsel.model.text import quoted_path
from hirsel.model.units import format_size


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
