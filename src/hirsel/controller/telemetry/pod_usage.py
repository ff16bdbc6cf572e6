"""What each node's device plugin last said of its pods. It is not stored, since it is said every second."""

from __future__ import annotations

import time
from collections.abc import Sequence

from hirsel.model.pods import PodUse

_BELIEVED_FOR = 60.0


class Pods:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, Sequence[PodUse]]] = {}

    def hear(self, node: str, uses: Sequence[PodUse]) -> None:
        self._heard[node] = time.monotonic(), uses

    def on(self, node: str) -> Sequence[PodUse]:
        at, uses = self._heard.get(node, (0.0, ()))
        return uses if time.monotonic() - at < _BELIEVED_FOR else ()
