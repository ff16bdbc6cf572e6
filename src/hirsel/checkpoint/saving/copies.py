"""This module replicates each shard to other disks, so that losing one disk loses no checkpoint."""

from __future__ import annotations

import os

from hirsel.checkpoint.format.names import shard_name
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage.disks import Hop
from hirsel.checkpoint.storage.memory import Buffer
from hirsel.checkpoint.storage.writing import NewFile
from hirsel.model.units import MIB

_CHUNK = 16 * MIB


def exchange_copies(channel: Channel, hops: list[Hop], file: memoryview, folder: str) -> OSError | None:
    """Return the first failure to write. The exchange goes on after one, or the senders would hang."""
    failures = [_hop(channel, hop, file, folder) for hop in hops]
    return next(filter(None, failures), None)


def _hop(channel: Channel, hop: Hop, file: memoryview, folder: str) -> OSError | None:
    incoming = int.from_bytes(channel.swap(len(file).to_bytes(8), hop.to, hop.source))
    outgoing = 0 if hop.to is None else len(file)
    scratch, offsets = Buffer(min(incoming, _CHUNK)), iter(range(0, max(incoming, outgoing), _CHUNK))

    def exchange(offset: int) -> memoryview:
        chunk = scratch.view[: max(incoming - offset, 0)]
        channel.transfer(
            [] if hop.to is None else [(hop.to, file[offset : offset + _CHUNK])],
            [] if hop.source is None else [(hop.source, chunk)],
        )
        return chunk

    failure = None
    if hop.source is not None:
        try:
            with NewFile(os.path.join(folder, shard_name(hop.source, hop.copy)), direct=True) as copy:
                for offset in offsets:
                    copy.write(exchange(offset))
        except OSError as error:
            failure = error
    for offset in offsets:
        exchange(offset)
    return failure
