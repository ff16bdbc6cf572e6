"""These types hold what a node's device plugin and its pool tell each other."""

from __future__ import annotations

from msgspec import Struct

from hirsel.model.gpus.cards import Card
from hirsel.model.units import format_apart


class PodUse(Struct, frozen=True, kw_only=True):
    """This is what one container holds of one card."""

    namespace: str
    name: str
    container: str
    resource: str
    card_uuid: str
    leases: tuple[str, ...]
    memory_bytes: int
    used_bytes: int | None = None
    pids: tuple[int, ...] = ()
    limit_bytes: int | None = None
    """The use beyond which a share is overrun, which allows for its CUDA context."""

    @property
    def pod(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def overrun(self) -> str | None:
        if self.used_bytes is None or self.used_bytes <= (self.limit_bytes or self.memory_bytes):
            return None
        used, share = format_apart(self.used_bytes, self.memory_bytes)
        return f"uses {used} of GPU memory, and its share is {share}"


class OwnNode(Struct, frozen=True):
    """This is what an agent knows of its node, with or without a controller."""

    id: str
    name: str
    cards: tuple[Card, ...]
