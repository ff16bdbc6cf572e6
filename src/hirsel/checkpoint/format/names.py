"""This module names folders and files. No path is taken from a manifest, and no other name is touched."""

from __future__ import annotations

import re

import msgspec

MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
"""This marker file tells a save that never finished from a checkpoint that has lost its manifest."""
PRIVATE = ".hirsel"
MAX_STEP = 10**18 - 1
MAX_COPIES = 9

_GENERATION = re.compile(r"([0-9]{6,18})-step-([0-9]{1,18})-attempt-([0-9]{1,18})-([0-9a-f]{8})")
_SHARD = re.compile(r"rank-([0-9]{5,9})(?:\.copy[1-9])?\.safetensors")


class Generation(msgspec.Struct, frozen=True, order=True):
    """A generation identifies one save.

    The higher sequence number is newer, whatever steps and clocks say.
    """

    sequence: int
    attempt: int
    run: str
    step: int

    @property
    def name(self) -> str:
        return f"{self.sequence:06d}-step-{self.step}-attempt-{self.attempt}-{self.run}"


def generation_named(name: str) -> Generation | None:
    if not (match := _GENERATION.fullmatch(name)):
        return None
    generation = Generation(int(match[1]), int(match[3]), match[4], int(match[2]))
    return generation if generation.name == name else None


def shard_name(rank: int, copy: int = 0) -> str:
    return f"rank-{rank:05d}{f'.copy{copy}' if copy else ''}.safetensors"


def rank_of_shard(name: str) -> int | None:
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def is_ours(name: str) -> bool:
    """Say whether a file in a generation's folder is one that a save writes."""
    return name in (MANIFEST, UNFINISHED) or rank_of_shard(name) is not None
