"""With HIRSEL_CHECK_API set, an answer that its type does not describe whole is an error."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from hirsel.controller.api.schema.operations import OPERATIONS, PRIVATE, shape_of
from hirsel.transport.http_server import Answer, Call, Route


def checked(routes: Iterable[Route]) -> list[Route]:
    types = {shape_of(each.method, each.path): each.answer for group in OPERATIONS.values() for each in group}
    types |= dict.fromkeys(PRIVATE)

    def check(kind: Any, answer: Answer) -> Answer:
        def at_once(call: Call) -> Any:
            check_answer(value := answer(call), kind)
            return value

        async def later(call: Call) -> Any:
            check_answer(value := await answer(call), kind)
            return value

        return answer if not kind else later if inspect.iscoroutinefunction(answer) else at_once

    return [(method, path, check(types[shape_of(method, path)], answer)) for method, path, answer in routes]


def check_answer(value: Any, kind: Any) -> None:
    if unknown := sorted(set(_left_out(value, msgspec.convert(value, kind)))):
        raise TypeError(f"{kind.__name__} does not declare {', '.join(unknown)}")


def _left_out(value: Any, described: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _left_out(inner, described[key]) if key in described else [key]
    elif isinstance(value, list | tuple):
        for pair in zip(value, described, strict=True):
            yield from _left_out(*pair)
