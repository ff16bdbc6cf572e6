"""This module tells administrators of sick cards, lost nodes, and short or full disks, once for each."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from hirsel.controller.notifications.outbox import Outbox
from hirsel.controller.notifications.wording import Message
from hirsel.model.text import printable
from hirsel.scheduling.state.pool_state import PoolView

LOST_AFTER = 30.0
"""A node that is away for fewer seconds, as during an upgrade, is not reported."""
FORGET_AFTER = 600.0
"""A problem is reported anew only if it had been gone for so many seconds."""
_INTERVAL = 2.0
_MAX_LISTED = 50


def problems_of(state: PoolView, own_disk: str | None) -> Iterator[tuple[str, str]]:
    """Yield each of the pool's problems, as a lasting key and a sentence."""
    if own_disk:
        yield "disk", f"The controller takes no jobs: {own_disk}"
    for node in state.members():
        expected = node.record.draining and not node.holdings  # it may well be switched off
        if node.state == "lost" and not expected and (node.lost_for >= LOST_AFTER or node.record.dead):
            yield f"lost {node.id}", f"Node {node.name} is lost"
        if node.disk_problem:
            yield f"disk {node.id}", f"Node {node.name} takes no jobs: {node.disk_problem}"
        for disk in node.short_disks:
            if not disk.problem:
                yield f"short {node.id} {disk.path}", f"On node {node.name}, {disk}"
        for card in node.record.cards:
            if card.problem:
                text = f"Card {card.index} ({card.model}) on {node.name} is unhealthy: {card.problem}"
                yield f"card {node.id} {card.uuid}", text


class KnownProblems:
    """The problems that have been reported, each with when it was last seen."""

    def __init__(self, keys: Iterable[str], now: float) -> None:
        self.seen_at = dict.fromkeys(keys, now)

    def news(self, problems: dict[str, str], now: float) -> Message | None:
        """Note the present problems, and return a message about those that are new."""
        new = [printable(text) for key, text in problems.items() if key not in self.seen_at]
        recent = {key: at for key, at in self.seen_at.items() if now - at < FORGET_AFTER}
        self.seen_at = recent | dict.fromkeys(problems, now)
        if not new:
            return None
        title = f"Hirsel: {new[0][:120]}" if len(new) == 1 else f"Hirsel has {len(new):,} new problems"
        return Message(title, "\n".join([*new[:_MAX_LISTED], "`hirsel status` says more."]), "failure")


async def alert_forever(
    outbox: Outbox, urls: Sequence[str], problems: Callable[[], Iterable[tuple[str, str]]]
) -> None:
    known = KnownProblems(outbox.store.alerted(), time.monotonic())
    while True:
        await asyncio.sleep(_INTERVAL)
        before = set(known.seen_at)
        message = known.news(dict(problems()), time.monotonic())
        if known.seen_at.keys() != before:
            notifications = outbox.address(message, urls) if message else []
            outbox.store.save_alerts(known.seen_at, notifications)
            outbox.add(notifications)
