"""This module counts a MIG card's layouts. A set of memory slices is a mask, with one bit for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache

from hirsel.model.gpus.partitions import Cut, MigProfile


def is_plain(profile: MigProfile) -> bool:
    """A variant, such as `1g.5gb+me`, is made only for whoever names it."""
    return profile.name.endswith("gb")


def compute_slices(profile: MigProfile) -> int:
    return int(profile.name.partition("g")[0])


def slices_of(cut: Cut) -> int:
    return ((1 << cut.size) - 1) << cut.start


def mask_of(cuts: Iterable[Cut]) -> int:
    mask = 0
    for cut in cuts:
        mask |= slices_of(cut)
    return mask


def layouts(profiles: tuple[MigProfile, ...], taken: int = 0) -> Iterator[int]:
    """Yield the slices in use for each way to add plain profiles around `taken`, adding none included."""
    return _grown(_placements(profiles), taken)


@lru_cache(maxsize=4096)
def full_layouts(profiles: tuple[MigProfile, ...], taken: int = 0) -> int:
    """Count the layouts around `taken` that have no room for anything more."""
    placements = _placements(profiles)
    return sum(all(mask & used for mask in placements) for used in layouts(profiles, taken))


def _placements(profiles: tuple[MigProfile, ...]) -> list[int]:
    return [slices_of(each.at(start)) for each in profiles if is_plain(each) for start in each.starts]


def _grown(placements: list[int], used: int) -> Iterator[int]:
    yield used
    for at, mask in enumerate(placements):
        if not mask & used:
            yield from _grown(placements[at + 1 :], used | mask)
