"""This module holds what every channel has: events that wait to be read, and input that waits to be taken."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable
from functools import partial

from hirsel.model.channels import MOST_BYTES, Answer, Event, Write
from hirsel.model.messages import Feed
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.stdin import Stdin

_CHUNK = 2**16
_EVENT_BYTES = 128
"""An event counts as this much besides its data, so that tiny ones are bounded too."""


class Channel:
    """A channel reads its sources into events while there is room, and passes input on to its sinks."""

    room = 2 * MOST_BYTES
    """With this much unread it reads no more, so whatever writes to it must wait."""

    def __init__(self, rank: Rank, poller: Poller) -> None:
        self.rank = rank
        self.finished = False
        """No event will be added."""
        self.reading: int | None = None
        """This is the call that waits for events."""
        self.writing: int | None = None
        """This is the call that waits for its input to be taken."""
        self._poller = poller
        self._events: deque[Event] = deque()
        self._cursor = self._held = 0
        self._sources: dict[int, tuple[int, int]] = {}
        """This holds the process and the stream of each descriptor that is read."""
        self._sinks: list[Stdin] = []
        self._written = 0

    def read(self, call: int, cursor: int) -> None:
        while self._cursor < cursor and self._events:
            self._held -= _size(self._events.popleft())
            self._cursor += 1
        self.reading = call

    def write(self, call: int, write: Write) -> None:
        self.writing, self._written = call, write.offset + len(write.data)
        for sink in self._sinks:
            sink.pending = Feed(call, 0, write.offset, write.data, write.last)

    def resize(self, size: tuple[int, int]) -> None:
        """Give its terminal this size, if it has one."""

    def signal(self, number: int) -> int:
        """Signal its processes, and count them."""
        return 0

    def give_grace(self) -> None:
        """Hear that its client was told to end, and has passed that on."""

    def next_deadline(self) -> float:
        return math.inf

    def step(self, answer: Callable[[int, Answer], None]) -> None:
        """Move what input can be moved, and answer the calls that need wait no longer."""
        for sink in self._sinks:
            if sink.pending and (descriptor := sink.descriptor) is not None:
                sink.flow()
                self._poller.set(descriptor, lambda: None, read=False, write=sink.pending is not None)
        taking = [sink for sink in self._sinks if sink.descriptor is not None]
        if self.writing is not None and not any(sink.pending for sink in taking):
            answer(self.writing, Answer(offset=self._written if taking else None))
            self.writing = None
        if self.reading is not None and (self._events or self.finished):
            answer(self.reading, self._next_events())
            self.reading = None
        for descriptor in self._sources:
            self._poller.set(descriptor, partial(self._take, descriptor), read=not self._is_full())

    def close(self) -> None:
        """End what it leads to. It is stepped until it has `finished`."""
        self._drop_streams()
        self.finished = True

    def _next_events(self) -> Answer:
        events, size = [], 0
        for event in self._events:
            if size >= MOST_BYTES:
                break
            events.append(event)
            size += _size(event)
        return Answer(events=events, done=self.finished and len(events) == len(self._events))

    def _is_full(self) -> bool:
        return self._held >= self.room

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self._held += _size(event)

    def _add_source(self, descriptor: int, process: int, stream: int) -> None:
        os.set_blocking(descriptor, False)
        self._sources[descriptor] = process, stream

    def _take(self, descriptor: int) -> bool:
        """Read a source once, and say whether that gave anything."""
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # a terminal that no process has open, or a connection that was reset
            data = b""
        if data:
            self._add(Event(*self._sources[descriptor], data))
        else:
            self._drop_source(descriptor)
        return bool(data)

    def _drop_source(self, descriptor: int) -> None:
        del self._sources[descriptor]
        self._poller.forget(descriptor)
        os.close(descriptor)

    def _drop_sink(self, sink: Stdin) -> None:
        if sink.descriptor is not None:
            self._poller.forget(sink.descriptor)
            sink.close()

    def _drop_streams(self) -> None:
        for descriptor in list(self._sources):
            self._drop_source(descriptor)
        for sink in self._sinks:
            self._drop_sink(sink)


def _size(event: Event) -> int:
    return len(event.data) + _EVENT_BYTES
