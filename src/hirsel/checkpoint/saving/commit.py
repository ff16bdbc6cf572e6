"""This module is the part of a save that runs in the background.

Write and sync every shard; copy each to another disk; rename a manifest into place on every disk; and
only then delete old checkpoints. The ranks vote between stages, so all reach the same outcome.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from hirsel.checkpoint.errors import SaveFailed, Superseded, Unstorable, cause
from hirsel.checkpoint.format import shard
from hirsel.checkpoint.format.manifest import MAX_MANIFEST, Shard, encode_manifest
from hirsel.checkpoint.format.names import UNFINISHED, Generation, shard_name
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.saving.copies import exchange_copies
from hirsel.checkpoint.saving.staging import Staged
from hirsel.checkpoint.storage.disks import hops
from hirsel.checkpoint.storage.site import Site
from hirsel.checkpoint.storage.writing import NewFile, begin_generation, sync_folder
from hirsel.model.text import quoted_path
from hirsel.model.units import MIB, format_size


@dataclass(frozen=True)
class Snapshot:
    """A snapshot holds all that the background thread needs. The program can change none of it."""

    generation: Generation
    staged: Staged
    tree: bytes
    arrays: msgspec.Raw
    differing: list[str]
    generators: dict[str, str]
    """This holds a checksum of each generator's state."""


class _Report(msgspec.Struct):
    """Each rank sends this to rank 0 for the manifest, once its shard is written."""

    shard: Shard
    generators: dict[str, str]


def commit(channel: Channel, site: Site, snapshot: Snapshot, copies: int) -> None:
    """Write and commit a snapshot, or remove it and raise `SaveFailed` or `Superseded` on every rank."""
    generation, folder = snapshot.generation, site.folder_of(snapshot.generation)
    try:
        with _stage(channel, site, "starting a save"):
            if site.lock:
                site.lock.check()
            site.remove_unfinished()
        with _stage(channel, site, "writing the shards"):
            begin_generation(folder)
            written = write_shard(snapshot.staged, os.path.join(folder, shard_name(channel.rank)))
        channel.doing = "copying the shards to other disks"
        failure = exchange_copies(
            channel, hops(site.disks, copies, channel.rank), snapshot.staged.file, folder
        )
        with _stage(channel, site, "copying the shards to other disks"):
            if failure:
                raise failure
            sync_folder(folder)
            if site.lock:
                site.lock.check()
        manifest = _manifest(channel, site, snapshot, written)
        with _stage(channel, site, "writing the manifest"):
            if site.lock:
                site.lock.commit(manifest, generation.name)
                _finish(folder)
    except (SaveFailed, Superseded, Unstorable):
        site.remove(generation)
        channel.vote("removing a failed save")
        raise


@contextlib.contextmanager
def _stage(channel: Channel, site: Site, doing: str) -> Iterator[None]:
    with channel.together(doing):
        try:
            yield
        except OSError as error:
            if site.lock and isinstance(error, FileNotFoundError):
                site.lock.check()  # a later attempt removes the unfinished saves that it finds
            raise SaveFailed(f"{cause(error)}, while {doing} in {quoted_path(site.path)}") from None


def write_shard(staged: Staged, path: str) -> Shard:
    file, block = staged.file, shard.block_size(len(staged.file))
    checksums: list[str] = []

    def hash_blocks() -> None:
        checksums[:] = [shard.checksum(file[first : first + block]) for first in range(0, len(file), block)]

    # The disk does not need the CPU, so hashing costs no time if it runs meanwhile.
    hasher = threading.Thread(target=hash_blocks, name="hirsel-hash", daemon=True)
    if len(file) > MIB:
        with contextlib.suppress(RuntimeError):  # no thread can start once the program is exiting
            hasher.start()
    try:
        with NewFile(path, direct=True) as target:
            target.write(file)
    finally:
        if hasher.ident:
            hasher.join()
    if not checksums:
        hash_blocks()
    return Shard(len(file), staged.data, staged.record, block, checksums)


def _manifest(channel: Channel, site: Site, snapshot: Snapshot, written: Shard) -> bytes:
    gathered = channel.gather(msgspec.json.encode(_Report(written, snapshot.generators)))
    manifest = b""
    with channel.together("making the manifest"):
        if reports := [msgspec.json.decode(each, type=_Report) for each in gathered]:
            alike = set(snapshot.generators.items()).intersection(*(r.generators.items() for r in reports))
            manifest = encode_manifest(
                step=snapshot.generation.step,
                time=time.time(),
                job=site.owner.job,
                shards=[report.shard for report in reports],
                tree=msgspec.Raw(snapshot.tree),
                arrays=snapshot.arrays,
                differing=snapshot.differing,
                alike=sorted(name for name, _ in alike),
            )
        if len(manifest) > MAX_MANIFEST:
            raise Unstorable(
                f"the manifest would take {format_size(len(manifest))}, and the limit is "
                f"{format_size(MAX_MANIFEST)}; keep large data in arrays, not in plain values"
            )
    return channel.broadcast(manifest) if len(site.disks) > 1 else manifest


def _finish(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, UNFINISHED))
    sync_folder(folder)
    sync_folder(os.path.dirname(folder))
