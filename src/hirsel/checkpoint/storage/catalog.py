"""What the disks' listings add up to: which checkpoints exist, and which may be deleted. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from hirsel.checkpoint.format.names import MANIFEST, UNFINISHED, Generation, generation_named, rank_of_shard


class Place(msgspec.Struct):
    """One disk, as it was listed."""

    name: str
    ranks: list[int]
    """Those that see it as their own folder. None do for a further source, which any rank can ask."""
    source: int
    """Its index among a rank's sources."""
    files: dict[str, int]
    failure: str | None


def where(places: Sequence[Place], index: int) -> str:
    """To follow a file's name in a message, if there is more than one place that it could be in."""
    return f" in {places[index].name}" if len(places) > 1 else ""


@dataclass
class Found:
    generation: Generation
    files: dict[int, dict[str, int]] = field(default_factory=dict)
    """Names and sizes, by the index of the place."""

    @property
    def unfinished(self) -> bool:
        """A manifest on any one disk is a commit, because none is written before every shard is safe."""
        return all(UNFINISHED in files and MANIFEST not in files for files in self.files.values())

    def shards(self) -> dict[int, list[tuple[int, str, int]]]:
        """Every copy of each rank's shard: its place, name and size."""
        found: dict[int, list[tuple[int, str, int]]] = {}
        for place, files in self.files.items():
            for name, size in sorted(files.items(), reverse=True):  # the original before its copies
                if (rank := rank_of_shard(name)) is not None:
                    found.setdefault(rank, []).append((place, name, size))
        return found


def catalog(places: Sequence[Place]) -> list[Found]:
    """Newest first."""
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
    """All that is older than the newest `keep` sound checkpoints. A damaged one takes no place among them."""
    kept = sorted(generation for generation in known if generation not in damaged)[-keep:]
    return sorted(generation for generation in known if len(kept) == keep and generation < kept[0])
