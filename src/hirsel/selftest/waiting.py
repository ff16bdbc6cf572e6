"""Every wait of the self-test goes through this module, so that each has a deadline."""

from __future__ import annotations

import time
from collections.abc import Iterator

_POLL_INTERVAL = 0.1


def polls(timeout: float, since: float | None = None) -> Iterator[None]:
    """Yield at once, and then at short intervals until `timeout` seconds after `since`, or after now."""
    deadline = (time.monotonic() if since is None else since) + timeout
    yield
    while time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        yield
