"""This module runs saves, and counts their successes and failures."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec

from hirsel.checkpoint.errors import RankLost, SaveFailed, some, warn
from hirsel.checkpoint.format.shard import checksum
from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.progress import Progress
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.saving.agreement import Agreement
from hirsel.checkpoint.saving.commit import Snapshot, commit
from hirsel.checkpoint.saving.staging import Staging
from hirsel.checkpoint.state.capture import Capture, Tolerance
from hirsel.checkpoint.state.generators import process_generators
from hirsel.checkpoint.stats import Stats
from hirsel.checkpoint.storage.memory import without_collection
from hirsel.checkpoint.storage.site import Site
from hirsel.model.units import format_duration

FAILURES_IN_A_ROW = 3


class _Pending:
    """This is a save that has been started, and whose outcome has not yet been collected."""

    def __init__(self, step: int, began: float) -> None:
        self.step, self.began = step, began
        self.handed_over = time.monotonic()
        self.committed_at = 0.0
        self.done = threading.Event()
        self.error: BaseException | None = None


class Saver:
    """A saver runs one save at a time.

    It stages the state while the program waits, and commits it on a background thread while the program goes
    on.
    """

    def __init__(
        self,
        front: Channel,
        back: Channel,
        site: Site,
        keep: int,
        copies: int,
        progress: Progress,
        stats: Stats,
    ) -> None:
        self._front, self._back, self._site = front, back, site
        self._keep, self._copies, self._progress, self._stats = keep, copies, progress, stats
        self._agreement, self._staging = Agreement(front), Staging(front.rank)
        self._pending: _Pending | None = None
        self._failures = 0
        self._named: set[str] = set()
        self._answered: set[str] = set()
        self._immutables: dict[str, weakref.ref[Any]] = {}

    def check(self, state: Mapping[Any, Any], tolerates: Tolerance, at_chosen_steps: bool = False) -> None:
        """Raise `Unstorable` now if a save would, and warn of what a resume would not restore.

        If the program saves only `at_chosen_steps`, an object that once gave its state may refuse at others.
        """
        excused = self._answered if at_chosen_steps else ()
        with without_collection():
            with self._front.together("checking the state"):
                draws = [(each, each.get()) for each in process_generators().values()]
                capture = Capture(state, self._front.size, tolerates, excused)
                for generator, before in draws:  # an unbroken run makes no check at this step
                    generator.set(before)
            self._answered = capture.answered
            self._agreement.check(capture)
        for line in capture.refusals if self._front.rank == 0 else ():
            warn(f"{line}. A save at such a step, as on SIGTERM, will fail")
        now, before = capture.immutables, self._immutables
        self._immutables = {key: weakref.ref(each) for key, each in now.items()}
        is_stale = now and all(key in before and before[key]() is each for key, each in now.items())
        if tolerates == "lazy" and is_stale and self._front.rank == 0:
            warn(
                f"the first step replaced none of the state's JAX arrays, {some(list(map(shown, now)))}. "
                "Put each step's new arrays into the state, or checkpoints will hold only the first ones"
            )
        self._warn(capture)

    def _warn(self, capture: Capture) -> None:
        for line in capture.warnings(self._named) if self._front.rank == 0 else ():
            warn(line)

    def start(self, state: Mapping[Any, Any], step: int) -> None:
        began = time.monotonic()
        self.settle()
        with without_collection():
            snapshot = self._snapshot(state, step)
        self._pending = pending = _Pending(step, began)
        if self._back.allows_threads:
            threading.Thread(
                target=self._run, args=(pending, snapshot), name="hirsel-save", daemon=True
            ).start()
        else:
            self._run(pending, snapshot)
        self._stats["shard_bytes"] = len(snapshot.staged.file)
        self._stats["last_stall_seconds"] = stall = time.monotonic() - began
        self._stats["stall_seconds"] += stall

    def _snapshot(self, state: Mapping[Any, Any], step: int) -> Snapshot:
        agreement = self._agreement
        with self._front.together("saving"):
            capture = Capture(state, self._front.size)
            tree = msgspec.json.encode(capture.tree)
        agreement.reach(capture, tree, step)
        self._warn(capture)
        with self._front.together("copying the state"):
            staged = self._staging.stage(capture, agreement)
        generators = {name: checksum(msgspec.json.encode(each)) for name, each in capture.generators.items()}
        generation = self._site.next_generation(step)
        return Snapshot(generation, staged, tree, agreement.arrays, agreement.unmarked, generators)

    def _run(self, pending: _Pending, snapshot: Snapshot) -> None:
        try:
            commit(self._back, self._site, snapshot, self._copies)
            pending.committed_at = time.monotonic()
            self._progress.saved(pending.step)
            self._site.rotate(snapshot.generation, self._keep)
            self._back.vote("removing old checkpoints")
        except BaseException as error:
            pending.error = error
        finally:
            pending.done.set()

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done.is_set()

    @property
    def fatal(self) -> BaseException | None:
        """Return a failure in the background that perhaps only this rank knows of."""
        if (pending := self._pending) is None:
            return None
        if pending.done.is_set():
            return None if isinstance(pending.error, SaveFailed) else pending.error
        limit = self._back.stall_limit
        if (since := self._back.idle_since) and time.monotonic() > max(since, pending.handed_over) + limit:
            return RankLost(
                f"rank {self._back.rank} has been stalled for over {format_duration(self._back.timeout)} "
                f"while writing step {pending.step:,}"
            )
        return None

    def settle(self) -> bool:
        """Wait for the save in progress. Return whether the latest save, if there was one, succeeded."""
        if (pending := self._pending) is None:
            return not self._failures
        while not pending.done.wait(0.1):
            if stalled := self.fatal:
                raise stalled
        if pending.committed_at:
            self._count_commit(pending)
        if isinstance(pending.error, SaveFailed):
            self._pending = None
            self._count_failure(pending)
        elif pending.error:  # it stays pending, so every later call raises it too
            raise pending.error
        self._pending = None
        return not self._failures

    def _count_commit(self, pending: _Pending) -> None:
        seconds, pending.committed_at = pending.committed_at - pending.began, 0.0
        self._failures = 0
        self._stats["saves"] += 1
        self._stats["committed_step"], self._stats["last_save_seconds"] = pending.step, seconds
        self._stats["save_seconds"] += seconds

    def _count_failure(self, pending: _Pending) -> None:
        self._failures += 1
        self._stats["failures"] += 1
        self._stats["last_error"] = text = f"step {pending.step:,} was not saved: {pending.error}"
        if self._failures >= FAILURES_IN_A_ROW:
            raise SaveFailed(f"{self._failures} saves in a row have failed; {text}")
        warn(f"{text}. The earlier checkpoints are kept")

    def release(self) -> None:
        self._staging.release()
