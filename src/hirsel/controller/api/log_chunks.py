"""This module turns what nodes have read of ranks' logs into the chunks of an answer. It does no I/O."""

from __future__ import annotations

import base64
import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from hirsel.controller.views.jobs import View
from hirsel.model.messages import LogChunk, LogRead


class _Piece(NamedTuple):
    rank: int
    stream: int
    order: int
    at: float
    """This is 0 where no time was kept."""
    data: bytes
    dropped: bool = False


def chunk_views(read: Sequence[tuple[LogRead, LogChunk]], unfinished: set[str], times: bool) -> list[View]:
    """Return each rank's output in the order in which it was read. With `times`, ranks are merged by time.

    `unfinished` holds the `RANK.STREAM` of each stream that is in the middle of a line, and is kept so.
    """
    ranks = []
    for _, group in itertools.groupby(sorted(read, key=lambda each: each[0].rank), lambda each: each[0].rank):
        streams = list(group)
        key = attrgetter("at" if any(request.path for request, _ in streams) else "order")
        ranks.append(list(heapq.merge(*(_pieces(*each, unfinished) for each in streams), key=key)))
    pieces = heapq.merge(*ranks, key=attrgetter("at")) if times else itertools.chain(*ranks)
    views = []
    for (rank, stream, at, dropped), run in itertools.groupby(
        pieces, lambda piece: (piece.rank, piece.stream, times and piece.at, piece.dropped)
    ):
        data = base64.b64encode(b"".join(piece.data for piece in run)).decode()
        view: View = {"rank": rank, "stream": "stderr" if stream else "stdout", "data": data}
        views.append(view | ({"at": at or None} if times else {}) | ({"dropped": True} if dropped else {}))
    return views


def _pieces(read: LogRead, chunk: LogChunk, unfinished: set[str]) -> Iterator[_Piece]:
    name, pieces = f"{read.rank}.{read.stream}", chunk.pieces or [(0, 0.0, len(chunk.data))]
    if chunk.dropped:
        line = "\n" * (name in unfinished) + f"hirsel: {chunk.dropped}\n"
        unfinished.discard(name)
        yield _Piece(read.rank, read.stream, *pieces[0][:2], line.encode(errors="replace"), dropped=True)
    if chunk.data:
        (unfinished.discard if chunk.data.endswith(b"\n") else unfinished.add)(name)
        offset = 0
        for order, at, length in pieces:
            yield _Piece(read.rank, read.stream, order, at, chunk.data[offset : offset + length])
            offset += length
