"""Advisory leases keep separate pools on one machine off each other's GPU memory.

Each is the name of an abstract Unix socket. That needs no root and no file, anyone on the machine can read
it, and it is gone when its holder is. Nothing listens on it.
"""

from __future__ import annotations

import hashlib
import os
import re
import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from hirsel.model.gpus.cards import Card
from hirsel.model.records import DeviceAssignment, Placement

_SOCKET_NAME = re.compile(rb" @hirsel-lease/([0-9a-f]+)/([0-9a-f]{16})/([0-9]{1,15})/")


def _key(uuid: str) -> str:
    return hashlib.blake2s(uuid.encode(), digest_size=8).hexdigest()


def _posted(node: str) -> tuple[Counter[str], Counter[str]]:
    """Return the bytes leased on each slice, first by this node's pool and then by other pools."""
    ours: Counter[str] = Counter()
    theirs: Counter[str] = Counter()
    try:
        with open("/proc/net/unix", "rb") as file:
            listed = file.read()
    except OSError:
        listed = b""
    for pool, key, size in _SOCKET_NAME.findall(listed):
        (ours if pool.decode() == node else theirs)[key.decode()] += int(size)
    return ours, theirs


def post(
    node: str, leases: Iterable[DeviceAssignment], sizes: Mapping[str, int]
) -> list[socket.socket] | None:
    """Take advisory leases on these slices, or return `None` if another pool has the memory.

    Posting before looking means that of two pools that race, at least one sees the other.
    """
    sockets = []
    for lease in (leases := [lease for lease in leases if lease.uuid in sizes]):
        sockets.append(socket.socket(socket.AF_UNIX))
        sockets[-1].bind(
            f"\0hirsel-lease/{node}/{_key(lease.uuid)}/{lease.memory_bytes}/{os.urandom(6).hex()}"
        )
    ours, theirs = _posted(node) if sockets else (Counter(), Counter())
    if all(not theirs[key := _key(x.uuid)] or ours[key] + theirs[key] <= sizes[x.uuid] for x in leases):
        return sockets
    for held in sockets:
        held.close()
    return None


def with_other_pools(node: str, cards: Sequence[Card]) -> tuple[Card, ...]:
    """Return the cards with what other pools have leased on them."""
    theirs = _posted(node)[1] if any(not card.simulated for card in cards) else Counter()
    return tuple(
        replace(
            card,
            promised_bytes=min(theirs[_key(card.uuid)], card.memory_bytes),
            promised_instances=tuple(each.uuid for each in card.instances if theirs[_key(each.uuid)]),
        )
        if theirs or card.promised_bytes or card.promised_instances
        else card
        for card in cards
    )


def sizes_of(cards: Mapping[str, Card], places: Iterable[Placement]) -> dict[str, int]:
    """Return the size of each card or instance in these places. No other pool can have a simulated one."""
    return {
        lease.uuid: lease.memory_bytes if lease.kind == "mig" else card.memory_bytes
        for place in places
        for lease in place.leases
        if (card := cards.get(lease.card_uuid)) and not card.simulated
    }
