"""This module finds the newest checkpoint that is whole for every rank, and restores it."""

from __future__ import annotations

import os
import time
from collections.abc import MutableMapping, Sequence
from typing import Any

import msgspec

from hirsel.checkpoint.errors import Damaged, Mismatch, NewerFormat, NoUsableCheckpoint, note, some, warn
from hirsel.checkpoint.format.names import Generation
from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.loading.fetch import Fetcher
from hirsel.checkpoint.loading.restoration import Restoration, first_records
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.stats import Resumed
from hirsel.checkpoint.storage.catalog import catalog
from hirsel.checkpoint.storage.disks import Disks
from hirsel.checkpoint.storage.inventory import take_inventory
from hirsel.checkpoint.storage.memory import without_collection
from hirsel.checkpoint.storage.sources import Source
from hirsel.model.text import counted, quoted_path


def resume(
    channel: Channel,
    disks: Disks,
    sources: Sequence[Source],
    state: MutableMapping[Any, Any],
    damaged: set[Generation],
    whole: bool = True,
    step: int | None = None,
) -> Resumed | None:
    """Restore the state, and add bad checkpoints to `damaged`. Return `None` only if no disk holds one."""
    began, path = time.monotonic(), sources[0].name
    places = take_inventory(channel, disks, sources)
    skipped = [f"{place.name} cannot be reached: {place.failure}" for place in places if place.failure]
    may_start_afresh = not skipped
    for found in catalog(places):
        generation = found.generation
        if step not in (None, generation.step):
            continue
        named = f"step {generation.step} ({generation.name})"
        if found.unfinished:
            skipped.append(f"{named} was never finished")
            continue
        try:
            with without_collection():
                fetcher = Fetcher(channel, places, sources, found)
                warnings = _restore(channel, fetcher, state, whole)
        except Damaged as error:
            skipped.append(f"{named} is damaged: {error}")
            damaged.add(generation)
            may_start_afresh = False
            continue
        except (Mismatch, NewerFormat) as error:
            raise type(error)(
                f"cannot resume from {named} in {quoted_path(path)}: {error}"
            ) from error.__cause__
        resumed = Resumed(
            step=fetcher.manifest.step,
            ranks=len(fetcher.manifest.shards),
            path=os.path.join(path, generation.name),
            skipped=tuple(skipped),
            repaired=_merged_over_ranks(channel, fetcher.repaired),
            seconds=time.monotonic() - began,
            bytes_read=fetcher.bytes_read,
        )
        lines = _merged_over_ranks(channel, warnings)
        if channel.rank == 0:
            for line in lines:
                warn(line)
            _log_resume(resumed, fetcher.manifest.differing if resumed.ranks != channel.size else [])
        return resumed
    if not may_start_afresh:
        raise NoUsableCheckpoint(
            f"no checkpoint in {quoted_path(path)} can be used:\n"
            + "".join(f"  {reason}\n" for reason in skipped)
            + "To start from the beginning, use another folder, as a new job does."
        )
    if skipped and channel.rank == 0:
        warn(f"there is no checkpoint to resume from: {'; '.join(skipped)}")
    return None


def _restore(channel: Channel, fetcher: Fetcher, state: MutableMapping[Any, Any], whole: bool) -> list[str]:
    """Restore the state, and return what could not be restored."""
    manifest = fetcher.manifest
    records = fetcher.records(first_records(manifest, channel.rank, channel.size))
    while True:
        restoration = Restoration(manifest, records, channel.rank, channel.size)
        try:
            with channel.together("matching the checkpoint to the state"):
                restoration.plan(state, whole)
            if not channel.vote("asking for the other ranks' records", restoration.lacks_records)[0]:
                fetcher.fill(restoration.reads)
                restoration.apply(channel)
                return restoration.warnings
        finally:
            restoration.close()
        records |= fetcher.records(set(range(len(manifest.shards))) - records.keys())


def _merged_over_ranks(channel: Channel, lines: list[str]) -> tuple[str, ...]:
    if not channel.vote("finishing the resume", bool(lines))[0]:
        return ()
    gathered = channel.gather(msgspec.json.encode(lines))
    merged = sorted({line for each in gathered for line in msgspec.json.decode(each, type=list[str])})
    return msgspec.json.decode(channel.broadcast(msgspec.json.encode(merged)), type=tuple[str, ...])


def _log_resume(resumed: Resumed, differing: list[str]) -> None:
    for reason in resumed.skipped:
        warn(reason)
    for flaw in resumed.repaired:
        warn(f"{flaw}; a good copy was used")
    if differing:
        warn(f"every rank now has rank 0's {some(list(map(shown, differing)))}, where the old ranks differed")
    text = f"resumed from step {resumed.step}, which {counted(resumed.ranks, 'rank')} saved"
    (warn if resumed.skipped else note)(text)
