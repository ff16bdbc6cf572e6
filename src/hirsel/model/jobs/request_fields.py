"""This module checks the fields that describe a program in a submission, in `hirsel exec` or in a step.

Arguments, variables and paths may hold bytes that are not UTF-8. In JSON each such byte is a lone
surrogate from U+DC80 to U+DCFF, as Python writes it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted, readable
from hirsel.model.units import format_size, parse_integer


def parse_program(body: dict[str, Any]) -> tuple[tuple[bytes, ...], dict[bytes, bytes]]:
    """Return the `command` and the `env` of a request."""
    argv = tuple(parse_bytes(word, "an argument") for word in typed_field(body, "command", list, []))
    if not argv or not argv[0]:
        raise BadRequest("there is no command to run")
    env = parse_variables(body)
    _check_size(argv, env)
    return argv, env


def parse_variables(body: dict[str, Any]) -> dict[bytes, bytes]:
    variables = tuple(typed_field(body, "env", dict, {}).items())
    try:
        return _cached_environment(variables)
    except TypeError:  # a list or a table among them, which is refused by name
        return parse_environment(variables)


def parse_path(value: object, what: str) -> bytes | None:
    return None if value is None else parse_bytes(value, what)


def parse_environment(variables: tuple[tuple[str, object], ...]) -> dict[bytes, bytes]:
    env = {
        parse_bytes(name, "a variable's name"): parse_bytes(value, f"the variable {quoted(name)}")
        for name, value in variables
    }
    env.pop(b"HIRSEL_TOKEN", None)  # the store must never hold one
    for name in env:
        if not name or b"=" in name:
            raise BadRequest(f"{quoted(readable(name))} cannot be a variable's name")
    _check_size((), env)
    return env


_cached_environment = lru_cache(maxsize=2)(parse_environment)
"""The jobs of a sweep have one environment, and checking it is most of the work."""


def _check_size(argv: tuple[bytes, ...], env: dict[bytes, bytes]) -> None:
    if (size := sum(map(len, (*argv, *env, *env.values())))) > limits.MAX_COMMAND_BYTES:
        raise BadRequest(
            f"the command and its environment take {format_size(size)}; "
            f"the limit is {format_size(limits.MAX_COMMAND_BYTES)}"
        )


def parse_terminal(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise BadRequest(f"a terminal's size is its rows and its columns, not {quoted(value)}")
    return parse_integer(value[0], "rows", 1, 2**15), parse_integer(value[1], "columns", 1, 2**15)


def typed_field(body: dict[str, Any], field: str, kind: type, default: Any) -> Any:
    value = body.get(field, default)
    if not isinstance(value, kind):
        raise BadRequest(f"{field} must be a {kind.__name__}, not {quoted(value)}")
    return value


def parse_bytes(value: object, what: str) -> bytes:
    if not isinstance(value, str):
        raise BadRequest(f"{what} must be text, not {quoted(value)}")
    if "\0" in value:
        raise BadRequest(f"{what} holds a NUL character, which no program can be given: {quoted(value)}")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise BadRequest(f"{what} is not valid Unicode: {quoted(value)}") from None
