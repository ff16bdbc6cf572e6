"""This module inspects checkpoints from outside a run.

It takes no lock, writes nothing, and needs no PyTorch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hirsel.checkpoint.errors import Damaged, NewerFormat, cause
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.format.manifest import Manifest, Shard, decode_manifest
from hirsel.checkpoint.format.names import MANIFEST, generation_named, shard_name
from hirsel.checkpoint.format.shard import MAX_BLOCK, checksum
from hirsel.checkpoint.loading.fetch import flaw_in_size, read_manifest
from hirsel.checkpoint.storage.catalog import Found, catalog, where
from hirsel.checkpoint.storage.inventory import listed
from hirsel.checkpoint.storage.memory import Buffer
from hirsel.checkpoint.storage.sources import Folder, Source
from hirsel.model.errors import BadRequest, NotFound
from hirsel.model.text import quoted_path


@dataclass
class Summary:
    """A summary is what `hirsel checkpoint ls` and `verify` report of one checkpoint."""

    name: str
    sequence: int
    step: int
    attempt: int
    state: str = "committed"
    """This is `committed`, `ok` (verified), `repairable` (by copies), `damaged` or the like.

    The others are `unfinished` and `newer-format`.
    """
    job: str | None = None
    saved_at: float | None = None
    ranks: int | None = None
    size_bytes: int | None = None
    problems: list[str] = field(default_factory=list)


class Folders:
    """This is a checkpoint folder, or its copies on several disks. The first path may name one checkpoint."""

    def __init__(self, paths: Sequence[str], step: int | None = None, further: Sequence[Source] = ()) -> None:
        for path in paths:
            if not os.path.isdir(path):
                raise NotFound(f"{quoted_path(path)} is not a folder")
        parent, only = os.path.split(os.path.realpath(paths[0])) if paths else ("", "")
        paths = [parent, *paths[1:]] if generation_named(only) else paths
        self.sources: list[Source] = [*map(Folder, paths), *further]
        self.places = [listed(source, source.name, [], index) for index, source in enumerate(self.sources)]
        for place in self.places:
            if place.failure:
                raise BadRequest(f"cannot list {quoted_path(place.name)}: {place.failure}")
        self.found = [
            each
            for each in catalog(self.places)
            if step in (None, each.generation.step) and generation_named(only) in (None, each.generation)
        ]

    def bytes_to_verify(self) -> int:
        shards = (each.shards().values() for each in self.found if not each.unfinished)
        return sum(max(size, 0) for by_rank in shards for copies in by_rank for _, _, size in copies)

    def summarize(self, found: Found, on_bytes: Callable[[int], None] | None = None) -> Summary | None:
        """Read every byte if `on_bytes` is given. Return `None` if a live run has deleted it meanwhile."""
        generation = found.generation
        summary = Summary(generation.name, generation.sequence, generation.step, generation.attempt)
        if found.unfinished:
            summary.state = "unfinished"
            return summary
        try:
            manifest = self._manifest(found, summary.problems)
        except NewerFormat as error:
            summary.state, summary.problems = "newer-format", [str(error)]
            return summary
        if manifest:
            summary.step, summary.job, summary.saved_at = manifest.step, manifest.job, manifest.time
            summary.ranks = len(manifest.shards)
            summary.size_bytes = sum(each.size for each in manifest.shards)
        if not (manifest and self._shards_are_whole(found, manifest, summary.problems, on_bytes)):
            summary.state = "damaged"
        elif summary.problems or on_bytes:
            summary.state = "repairable" if summary.problems else "ok"
        return None if summary.problems and self._was_deleted(found) else summary

    def _was_deleted(self, found: Found) -> bool:
        now = catalog([listed(source, source.name, [], 0) for source in self.sources])
        return all(each.unfinished for each in now if each.generation == found.generation)

    def _manifest(self, found: Found, problems: list[str]) -> Manifest | None:
        manifest = None
        for place, files in found.files.items():
            try:
                if MANIFEST not in files:
                    raise Damaged("the manifest is missing")
                read = decode_manifest(
                    read_manifest(self.sources[place], found.generation.name, files[MANIFEST])
                )
                tree.decode(read.tree)
                manifest = read
            except Damaged as error:
                problems.append(f"{error}{where(self.places, place)}")
        return manifest

    def _shards_are_whole(
        self, found: Found, manifest: Manifest, problems: list[str], on_bytes: Callable[[int], None] | None
    ) -> bool:
        copies, whole, scratch = found.shards(), True, Buffer(MAX_BLOCK).view
        for rank, shard in enumerate(manifest.shards):
            lacking = set(range(len(shard.checksums)))
            if rank not in copies:
                problems.append(f"{shard_name(rank)} is missing")
            for place, name, size in copies.get(rank, ()):
                flaw = flaw_in_size(size, shard.size)
                bad = lacking if flaw else set[int]()
                if on_bytes and not flaw:
                    file = f"{found.generation.name}/{name}"
                    flaw, bad = _scan(self.sources[place], file, shard, scratch, on_bytes)
                if flaw:
                    problems.append(f"{name}{where(self.places, place)} {flaw}")
                lacking &= bad
            whole = whole and not lacking
        return whole


def _scan(
    source: Source, file: str, shard: Shard, scratch: memoryview, on_bytes: Callable[[int], None]
) -> tuple[str | None, set[int]]:
    """Return a file's first flaw, and the indices of all its bad blocks."""
    flaws = {}
    for index, expected in enumerate(shard.checksums):
        offset = index * shard.block
        block = scratch[: min(shard.block, shard.size - offset)]
        try:
            source.read(file, offset, block)
            if checksum(block) != expected:
                flaws[index] = f"fails its checksum in the block at byte {offset:,}"
        except OSError as error:
            flaws[index] = f"cannot be read: {cause(error)}"
        on_bytes(len(block))
    return next(iter(flaws.values()), None), set(flaws)
