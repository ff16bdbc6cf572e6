"""This module holds `hirsel.report`. Training scripts import it, so it loads nothing of the pool's."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def report(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Report a task's results, as in `report(loss=0.21)` or `report({"test/loss": 0.21})`.

    `hirsel results` shows the last value of each name. Outside a job this does nothing. A report that cannot
    be kept never ends the job: it makes a warning.
    """
    if not (path := os.environ.get("HIRSEL_RESULTS")):
        return
    import json

    try:
        given = {str(name): value for name, value in dict(values or {}, **named).items()}
        line = json.dumps(given, separators=(",", ":"), default=_plain) + "\n"
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            os.write(descriptor, line.encode())  # in one call, so that the lines of two processes do not mix
        finally:
            os.close(descriptor)
    except (OSError, TypeError, ValueError) as error:
        import warnings

        warnings.warn(f"hirsel.report could not report that: {error}", RuntimeWarning, stacklevel=2)


def _plain(value: Any) -> object:
    """Make a number of a tensor or of NumPy's scalar, and text of anything that is no collection."""
    try:
        if hasattr(value, "item"):
            return item if isinstance(item := value.item(), int | float | str) else str(item)
        if hasattr(value, "items"):
            return dict(value.items())
        if hasattr(value, "__float__"):
            return float(value)
    except (RuntimeError, TypeError, ValueError):  # it has several elements
        return []
    return [] if hasattr(value, "__len__") else str(value)  # the keeper says that a list is no result
