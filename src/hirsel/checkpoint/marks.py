"""These wrappers mark the parts of a state that are not the same on every rank."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

from hirsel.checkpoint.format.boxes import Box
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

T = TypeVar("T")
Resize = Callable[[list[Any], int, int], Any] | Literal["first", "reset"]


class Sharded(Generic[T]):
    """This marks a rank's box of a larger array. Together the boxes must cover it, without overlap.

    `value` may be a view, such as a field without its halo. Assign to it if the array is swapped.
    """

    def __init__(self, value: T, global_shape: Sequence[int], offset: Sequence[int]) -> None:
        self.value, self.global_shape, self.offset = value, global_shape, offset
        geometry_of(self)


def geometry_of(mark: Sharded[Any]) -> tuple[tuple[int, ...], Box]:
    """Return the global shape, and this rank's box in it."""
    shape = getattr(mark.value, "shape", None)
    if shape is None:
        raise BadRequest(f"Sharded takes an array or a tensor, not {type(mark.value).__name__}")
    try:
        whole = tuple(map(operator.index, mark.global_shape))
        box = Box(tuple(map(operator.index, mark.offset)), tuple(shape))
    except TypeError:
        raise BadRequest("Sharded's global_shape and offset need one whole number per axis") from None
    if not box.lies_in(whole):
        raise BadRequest(f"a shard of shape {box.shape} at offset {box.start} does not lie in {whole}")
    return whole, box


class PerRank(Generic[T]):
    """This marks a value that differs between ranks. At the same rank count, each gets its own back.

    `resize` says what a rank gets at another count: `"first"` is the old rank 0's value, `"reset"` leaves
    the value as the program made it, and a function is called as `resize(old_values, rank, ranks)`.
    Without it, resuming at another count is an error.
    """

    def __init__(self, value: T, resize: Resize | None = None) -> None:
        if not (resize is None or callable(resize) or resize in ("first", "reset")):
            raise BadRequest(f"PerRank's resize is 'first', 'reset' or a function, not {quoted(resize)}")
        self.value, self.resize = value, resize
