"""This module lists every disk once, and gives all ranks the same listings."""

from __future__ import annotations

import socket
from collections.abc import Sequence

import msgspec

from hirsel.checkpoint.errors import cause
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage.catalog import Place
from hirsel.checkpoint.storage.disks import Disks
from hirsel.checkpoint.storage.sources import Source
from hirsel.model.text import printable


def take_inventory(channel: Channel, disks: Disks, sources: Sequence[Source]) -> list[Place]:
    """Return every disk's listing. `sources` begins with this rank's own folder."""
    channel.vote("listing the checkpoints")
    own = sources[0].name + (f" on {socket.gethostname()}" if len(disks) > 1 else "")
    places = [listed(sources[0], own, disk, 0) for disk in disks if disk[0] == channel.rank]
    if channel.rank == 0:
        places += [listed(source, source.name, [], index) for index, source in enumerate(sources) if index]
    parts = channel.gather(msgspec.json.encode(places))
    everything = channel.broadcast(b"[" + b",".join(parts) + b"]")
    return [place for part in msgspec.json.decode(everything, type=list[list[Place]]) for place in part]


def listed(source: Source, name: str, ranks: list[int], index: int) -> Place:
    try:
        return Place(printable(name), ranks, index, source.files(), None)
    except OSError as error:
        return Place(printable(name), ranks, index, {}, printable(cause(error)))
