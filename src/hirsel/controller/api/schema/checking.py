"""With HIRSEL_CHECK_API set, an answer that its type does not describe whole is an error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from hirsel.controller.api.schema.lookup import type_named
from hirsel.transport.http_server import Document


def check_answer(value: Any, kind: str) -> None:
    if isinstance(value, Document):
        value = msgspec.json.decode(value.body)
    if unknown := sorted(set(_left_out(value, msgspec.convert(value, type_named(kind))))):
        raise TypeError(f"{kind} does not declare {', '.join(unknown)}")


def _left_out(value: Any, described: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _left_out(inner, described[key]) if key in described else [key]
    elif isinstance(value, list | tuple):
        for pair in zip(value, described, strict=True):
            yield from _left_out(*pair)
