"""Device plugins report their pods' usage every second, so it is not stored."""

from __future__ import annotations

import time
from collections.abc import Sequence

from hirsel.model.pods import PodUse

_EXPIRY = 60.0


class Pods:
    """The latest report of pods from each node. A report expires after a minute."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Sequence[PodUse]]] = {}

    def hear(self, node: str, uses: Sequence[PodUse]) -> None:
        self._reports[node] = time.monotonic(), uses

    def on(self, node: str) -> Sequence[PodUse]:
        at, uses = self._reports.get(node, (0.0, ()))
        return uses if time.monotonic() - at < _EXPIRY else ()
