"""This module holds `hirsel.report`. Training scripts import it, so it loads nothing of the pool's."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_DEEPEST = 64
"""No name within the limit on its length is nested deeper."""


def report(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Report a task's results, as in `report(loss=0.21)` or `report({"test/loss": 0.21})`.

    `hirsel results` shows the last value of each name. Outside a job this does nothing. A report that cannot
    be kept never ends the job: it makes a warning.
    """
    if not (path := os.environ.get("HIRSEL_RESULTS")):
        return
    import json

    try:
        given = {} if values is None else _members(values)
        if given is None:
            raise TypeError(f"a {type(values).__name__} has no names; write it as in report(loss=0.21)")
        line = json.dumps(_plain(given | named, ()), separators=(",", ":")) + "\n"
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            os.write(descriptor, line.encode())  # in one call, so that the lines of two processes do not mix
        finally:
            os.close(descriptor)
    except Exception as error:  # the values' own methods may raise anything
        import warnings

        warnings.warn(f"hirsel.report could not report that: {error}", RuntimeWarning, stacklevel=2)


def _members(value: Any) -> dict[Any, Any] | None:
    """Return what is named in a mapping, a named tuple, a dataclass or the arguments that argparse read."""
    if hasattr(value, "items"):
        return dict(value.items())
    if names := getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None):
        return {name: getattr(value, name) for name in names}
    return vars(value) if type(value).__name__ in ("Namespace", "SimpleNamespace") else None


def _plain(value: Any, within: tuple[int, ...]) -> object:
    """Make what JSON holds of a value, which is inside the objects whose ids are `within`.

    What is no result becomes a list, so that the keeper drops it alone and says so.
    """
    if value is None or isinstance(value, int | float | str):
        return value
    if id(value) in within or len(within) > _DEEPEST:
        return []
    within += (id(value),)
    try:
        if hasattr(type(value), "total_seconds"):
            return float(value.total_seconds())
        if hasattr(type(value), "item"):  # a tensor, or NumPy's scalar, of which a long double gives itself
            return float(item) if type(item := value.item()) is type(value) else _plain(item, within)
        if (members := _members(value)) is not None:
            return {format(name): _plain(member, within) for name, member in members.items()}
        if hasattr(value, "__float__"):
            return float(value)
        return [] if hasattr(value, "__len__") else str(value)
    except Exception:  # as a tensor of several elements does
        return []
