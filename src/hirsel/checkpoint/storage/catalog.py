"""This module tells from the disks' listings which checkpoints exist, and which may be deleted."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from hirsel.checkpoint.format.names import MANIFEST, UNFINISHED, Generation, generation_named, rank_of_shard


class Place(msgspec.Struct):
    """A place is the listing of one disk's checkpoint folder."""

    name: str
    ranks: list[int]
    """These ranks see it as their own folder. None do for a further source, which any rank can ask."""
    source: int
    """This is its index among a rank's sources."""
    files: dict[str, int]
    failure: str | None


def where(places: Sequence[Place], index: int) -> str:
    """Return the words that follow a file's name in a message, if it could be in more than one place."""
    return f" in {places[index].name}" if len(places) > 1 else ""


@dataclass
class Found:
    """This is one checkpoint, with its files in every place that has any."""

    generation: Generation
    files: dict[int, dict[str, int]] = field(default_factory=dict)
    """This holds names and sizes, by the index of the place."""

    @property
    def unfinished(self) -> bool:
        """Say whether every disk marks the save as unfinished, and none has its manifest.

        A manifest on any disk commits the save, since none is written before all shards are safe.
        """
        return all(UNFINISHED in files and MANIFEST not in files for files in self.files.values())

    def shards(self) -> dict[int, list[tuple[int, str, int]]]:
        """Return the place, name and size of every copy of each rank's shard."""
        found: dict[int, list[tuple[int, str, int]]] = {}
        for place, files in self.files.items():
            for name, size in sorted(files.items(), reverse=True):  # the original before its copies
                if (rank := rank_of_shard(name)) is not None:
                    found.setdefault(rank, []).append((place, name, size))
        return found


def catalog(places: Sequence[Place]) -> list[Found]:
    """Return the checkpoints in these places, newest first."""
    found: dict[str, Found] = {}
    for index, place in enumerate(places):
        for path, size in place.files.items():
            folder, _, name = path.partition("/")
            if folder not in found and (generation := generation_named(folder)):
                found[folder] = Found(generation)
            if folder in found:
                found[folder].files.setdefault(index, {})[name] = size
    return sorted(found.values(), key=lambda each: each.generation, reverse=True)


def expired(known: Collection[Generation], damaged: Collection[Generation], keep: int) -> list[Generation]:
    """Return all that are older than the newest `keep` sound checkpoints. A damaged one does not count."""
    kept = sorted(generation for generation in known if generation not in damaged)[-keep:]
    return sorted(generation for generation in known if len(kept) == keep and generation < kept[0])
