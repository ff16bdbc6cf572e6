"""A rank's standard input is a pipe that the keeper fills, so that it outlives agent and controller."""

from __future__ import annotations

import os

from hirsel.model.messages import Fed, Feed


class Stdin:
    """This is the keeper's end of a rank's standard input, with how much has been written to it."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor: int | None = descriptor
        self.pending: Feed | None = None
        self._offset = 0

    def flow(self) -> Fed | None:
        """Write what the pipe takes, and answer once all is in. Bytes that came before are skipped."""
        feed = self.pending
        if feed is None:
            return None
        try:
            while self.descriptor is not None and 0 <= (done := self._offset - feed.offset) < len(feed.data):
                self._offset += os.write(self.descriptor, memoryview(feed.data)[done:])
        except BlockingIOError:
            return None
        except OSError:
            self.close()
        if feed.last and self._offset >= feed.offset:
            self.close()
        self.pending = None
        return Fed(feed.call, None if self.descriptor is None else self._offset)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
