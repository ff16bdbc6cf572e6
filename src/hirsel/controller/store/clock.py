"""The pool's clock tells the time of day, but runs on the machine's uptime, and so does not jump with it.

Every time that the controller stores, compares or shows comes from this clock, never from `time.time`.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time

from msgspec import MsgspecError, msgpack

from hirsel.controller.store.database import Database
from hirsel.home.files import boot_id
from hirsel.model.errors import StoreFailed
from hirsel.model.timeline import TOLERANCE, ClockStep, Timeline
from hirsel.model.units import format_duration

logger = logging.getLogger(__name__)

BELIEVED_AFTER = 300.0
"""The pool takes on a new time of day once the machine has kept it for this many seconds."""
_STORE_EVERY = 600.0


class PoolClock:
    """The clock carries on from its stored timeline, and watches the machine's time of day for jumps."""

    def __init__(self, database: Database) -> None:
        self._database, self._boot = database, boot_id()
        self._timeline = self._load()
        self._offset = self._timeline.resume(self._boot, _uptime(), time.time()) - _elapsed()
        self._stored_at = self._differs_since = -math.inf
        self.machine_ahead = 0.0
        """By how many seconds the machine's time of day was last seen to be ahead, if it differs."""

    def _load(self) -> Timeline:
        if stored := self._database.value("SELECT value FROM meta WHERE key = 'timeline'"):
            with contextlib.suppress(MsgspecError, TypeError):
                return msgpack.decode(stored, type=Timeline)
        latest = self._database.value("SELECT max(ended_at) FROM jobs")
        return Timeline(min(latest or math.inf, time.time()))

    def now(self) -> float:
        own, machines = _elapsed() + self._offset, time.time()
        return machines if abs(machines - own) <= TOLERANCE else own

    def ago(self, seconds: float) -> float:
        """Return a time such that whatever bears an earlier one is surely that old."""
        return self._timeline.ago(self.now(), seconds)

    def check(self) -> ClockStep | None:
        """Compare the two clocks, and return the step that the pool's is due to take, if any."""
        before, machines, elapsed = _elapsed(), time.time(), _elapsed()
        if elapsed - before > TOLERANCE / 10:  # the process was held up between the readings
            return None
        ahead = machines - elapsed - self._offset
        if abs(ahead) <= TOLERANCE:
            self._offset, self.machine_ahead = machines - elapsed, 0.0
        elif abs(ahead - self.machine_ahead) > TOLERANCE:
            self.machine_ahead, self._differs_since = ahead, elapsed
            way = "ahead of" if ahead > 0 else "behind"
            logger.warning("this machine's clock is %s %s the pool's", format_duration(abs(ahead)), way)
        if elapsed - self._stored_at > _STORE_EVERY:
            self.store()
        if not self.machine_ahead:
            return None
        believed = elapsed - self._differs_since >= BELIEVED_AFTER
        return self._timeline.correction(ahead) or (ClockStep(ahead) if believed else None)

    def take(self, step: ClockStep) -> None:
        self._timeline.take(step)
        self._offset, self.machine_ahead = self._offset + step.seconds, 0.0
        self.store()
        logger.warning("the pool has taken on this machine's time of day")

    def store(self) -> None:
        """Store the timeline if the disk allows. An earlier copy serves as well, until the next boot."""
        timeline, self._stored_at = self._timeline, _elapsed()
        timeline.at, timeline.boot, timeline.uptime = self.now(), self._boot, _uptime()
        with contextlib.suppress(StoreFailed):
            self._database.write("REPLACE INTO meta VALUES ('timeline', ?)", msgpack.encode(timeline))


def _elapsed() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _uptime() -> float:
    """Read the uptime as the kernel gives it to every process, whatever shifts this one's own clocks."""
    with open("/proc/uptime") as file:
        return float(file.read().split()[0])
