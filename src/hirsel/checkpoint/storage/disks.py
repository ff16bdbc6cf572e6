"""This module finds which ranks share a disk, and so which rank holds a copy for which."""

from __future__ import annotations

import contextlib
import os

import msgspec
import numpy as np

from hirsel.checkpoint.errors import CheckpointError, cause
from hirsel.checkpoint.format.names import PRIVATE
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage.writing import make_folders
from hirsel.model.text import quoted_path

Disks = list[list[int]]
"""This lists the ranks on each disk. The first is its leader, which locks, commits and deletes there."""


class Hop(msgspec.Struct, frozen=True):
    """A hop names the rank to send to and the rank to receive from, in one round of copying."""

    copy: int
    to: int | None
    source: int | None


def find_disks(channel: Channel, path: str, run: str) -> Disks:
    """Group the ranks by which probe files each one sees, since host names say nothing about mounts."""
    private = os.path.join(path, PRIVATE)
    probes = [f"{run}-{rank}.probe" for rank in range(channel.size)]
    leaders = np.zeros(channel.size, np.int64)
    try:
        with channel.together("making the checkpoint folder"):
            try:
                make_folders(private)
                if os.path.islink(private):
                    raise CheckpointError(f"{PRIVATE} in it is a link")
                os.close(
                    os.open(os.path.join(private, probes[channel.rank]), os.O_WRONLY | os.O_CREAT, 0o666)
                )
            except (OSError, CheckpointError) as error:
                why = "it is not a folder" if isinstance(error, FileExistsError) else cause(error)
                raise CheckpointError(f"cannot keep checkpoints in {quoted_path(path)}: {why}") from None
        with channel.together("finding which ranks share a disk"):
            seen = {*os.listdir(private), probes[channel.rank]}
            leaders[channel.rank] = next(rank for rank, probe in enumerate(probes) if probe in seen)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(private, probes[channel.rank]))
    return grouped(channel.maximum(leaders).tolist())


def grouped(lowest_seen: list[int]) -> Disks:
    disk_of: list[list[int]] = []
    for rank, lowest in enumerate(lowest_seen):
        disk_of.append([] if lowest == rank else disk_of[lowest])
        disk_of[rank].append(rank)
    return [disk for rank, disk in enumerate(disk_of) if disk[0] == rank]


def hops(disks: Disks, copies: int, rank: int) -> list[Hop]:
    """Return a rank's part in copying each shard to the next `copies - 1` disks, spread over their ranks."""
    here = next(index for index, disk in enumerate(disks) if rank in disk)
    place, width = disks[here].index(rank), len(disks[here])
    found = []
    for copy in range(1, min(copies, len(disks))):
        ahead, behind = disks[(here + copy) % len(disks)], disks[here - copy]
        turn, index = divmod(place, len(ahead))
        sources = behind[place::width]
        for number in range(max(turn + 1, len(sources))):
            to = ahead[index] if number == turn else None
            found.append(Hop(copy, to, sources[number] if number < len(sources) else None))
    return found
