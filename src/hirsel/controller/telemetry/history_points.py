"""A point sums up one node's readings over one step of time, with the mean and the peak of each series."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

SERIES = ("utilization", "used_bytes", "leased_bytes", "temperature_celsius", "power_watts")
SPANS = {"hour": (10, 360), "day": (300, 288)}
"""The seconds that a point stands for, and the number of points."""

Readings = list[float | None]
"""A card's readings, one after another, each in the order of `SERIES`.

It is flat because a tuple for each reading would keep setting off the garbage collector in a large pool.
"""
Summary = tuple[int, float, float]
"""The number of readings, their mean and their peak."""
Point = dict[int, Sequence[Summary]]
"""By the key of a card, the summary of each series."""

_CARD = struct.Struct("<I" + "Hff" * len(SERIES))
_NOTHING: Summary = (0, 0.0, 0.0)


def key_of(uuid: str) -> int:
    """Return what tells a card from the others of its node, in a tenth of the bytes of its UUID."""
    return zlib.crc32(uuid.encode())


def point_of(cards: Mapping[str, Readings]) -> Point:
    width = len(SERIES)
    return {key_of(uuid): [_summary(its[at::width]) for at in range(width)] for uuid, its in cards.items()}


def _summary(readings: list[Any]) -> Summary:
    known = [each for each in readings if each is not None] if None in readings else readings
    return (len(known), sum(known) / len(known), max(known)) if known else _NOTHING


def merged(earlier: Point, later: Point) -> Point:
    both = {key: list(map(_merged, earlier[key], later[key])) for key in earlier.keys() & later.keys()}
    return earlier | later | both


def _merged(one: Summary, other: Summary) -> Summary:
    if not (one[0] and other[0]):
        return one if one[0] else other
    count = one[0] + other[0]
    return count, (one[0] * one[1] + other[0] * other[1]) / count, max(one[2], other[2])


def encode(point: Point) -> bytes:
    return b"".join(_CARD.pack(key, *chain(*summaries)) for key, summaries in point.items())


def decode(data: bytes) -> Point:
    cards = _CARD.iter_unpack(data)
    return {card[0]: list(zip(card[1::3], card[2::3], card[3::3], strict=True)) for card in cards}


def series_of(points: Sequence[Point], uuid: str) -> dict[str, Any]:
    """Return a card's means by series, and under `peaks` its peaks. A step with no reading is `None`."""
    key, absent = key_of(uuid), [_NOTHING] * len(SERIES)
    columns = dict(zip(SERIES, zip(*(point.get(key, absent) for point in points), strict=True), strict=True))

    def part(at: int) -> dict[str, list[float | None]]:
        return {name: [round(x[at], 1) if x[0] else None for x in each] for name, each in columns.items()}

    return part(1) | {"peaks": part(2)}
