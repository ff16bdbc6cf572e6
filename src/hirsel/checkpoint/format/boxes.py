"""This module intersects rectangular parts of an array, and checks that they cover it exactly once."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter

import msgspec

MAX_SPLIT_AXES = 8


class Box(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A box is a rectangular part of an array, given by its first element and its shape."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def lies_in(self, whole: tuple[int, ...]) -> bool:
        return len(self.start) == len(self.shape) == len(whole) and all(
            0 <= first <= first + length <= limit
            for first, length, limit in zip(self.start, self.shape, whole, strict=True)
        )

    def meet(self, other: Box) -> Box | None:
        start = tuple(map(max, self.start, other.start))
        ends = zip(self.start, self.shape, other.start, other.shape, start, strict=True)
        shape = tuple(min(a + m, b + n) - first for a, m, b, n, first in ends)
        return Box(start, shape) if all(length > 0 for length in shape) else None

    def slices_in(self, outer: Box) -> tuple[slice, ...]:
        axes = zip(self.start, self.shape, outer.start, strict=True)
        return tuple(slice(first - origin, first - origin + length) for first, length, origin in axes)


@functools.lru_cache(maxsize=1024)
def whole_of(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of row-major order, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=256)
def flaw_in_cover(shape: tuple[int, ...], boxes: tuple[Box, ...]) -> str | None:
    """Say why the boxes do not cover `shape` exactly once, or return `None` if they do."""
    if not all(box.lies_in(shape) for box in boxes):
        return f"do not lie in the shape {shape}"
    covered, total = sum(box.volume for box in boxes), math.prod(shape)
    if covered < total:
        return f"cover only {covered:,} of the {total:,} elements of the shape {shape}"
    if covered > total:
        return "overlap"
    boxes = tuple(box for box in boxes if box.volume)
    axes = [axis for axis, length in enumerate(shape) if any(box.shape[axis] != length for box in boxes)]
    if len(axes) > MAX_SPLIT_AXES:
        return f"split {len(axes)} axes; the limit is {MAX_SPLIT_AXES}"
    # A sum of boxes is determined by its signed corners, so the corners of an exact cover cancel against
    # those of the whole. That takes one pass, where comparing every pair would not scale.
    corners: Counter[tuple[int, ...]] = Counter()
    signs = [(-1) ** sum(ends) for ends in itertools.product((0, 1), repeat=len(axes))]
    for box, weight in [*((box, 1) for box in boxes), (whole_of(shape), -1 if total else 0)]:
        edges = [(box.start[axis], box.start[axis] + box.shape[axis]) for axis in axes]
        for corner, sign in zip(itertools.product(*edges), signs, strict=True):
            corners[corner] += weight * sign
    return "overlap, and leave a gap" if any(corners.values()) else None
