"""This module holds the library's entry points, `Checkpointer` and `load`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, MutableMapping
from datetime import timedelta
from typing import Any

from hirsel.checkpoint.announcement import Announcement
from hirsel.checkpoint.arguments import Path, checked_count, checked_path, checked_state, checked_timeout
from hirsel.checkpoint.errors import CheckpointError, NoUsableCheckpoint, RankLost, SaveFailed, Stopped, warn
from hirsel.checkpoint.format.names import MAX_COPIES, MAX_STEP
from hirsel.checkpoint.loading.resume import resume
from hirsel.checkpoint.pace import Pace
from hirsel.checkpoint.progress import Progress
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.ranks.finding import find, new_wire
from hirsel.checkpoint.saving.saver import Saver
from hirsel.checkpoint.state import snapshots
from hirsel.checkpoint.state.baselines import remember_all
from hirsel.checkpoint.stats import Resumed, Stats, no_stats
from hirsel.checkpoint.stopping import StopFlag, print_error
from hirsel.checkpoint.storage import served, sources
from hirsel.checkpoint.storage.site import Site
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted_path

_COPY_TIMEOUT = 10.0
"""A run that is stopped, or has failed, waits this long for its last checkpoint to reach another node."""


class Checkpointer:
    """Saves a state in the background, and resumes it at any rank count.

        with Checkpointer({"model": model, "optimizer": optimizer}, "run-1") as checkpoints:
            for step in checkpoints.steps(100_000):
                train(step)

    Every rank makes one, and makes the same calls to it. A checkpoint's step is the number of steps done.

    Args:
        state: Arrays, tensors, objects with `state_dict()`, random generators and plain values, by key.
        path: The folder; by default `HIRSEL_CHECKPOINT_DIR`. It may be on each node's own disk.
        every: A duration such as `"5m"`, a number of steps, or `None` to save only on SIGTERM and at the end.
        keep: How many checkpoints to keep.
        comm: An mpi4py communicator or a torch process group; by default the world. `False` works alone.
        copies: On how many disks each shard is kept, where the ranks or their pool have several.
        timeout: How long to wait for another rank, or for a disk that has stalled.
    """

    def __init__(
        self,
        state: MutableMapping[Any, Any],
        path: Path | None = None,
        every: str | int | timedelta | None = "5m",
        keep: int = 3,
        comm: Any = None,
        *,
        copies: int = 2,
        timeout: str | float = "30m",
    ) -> None:
        self._state, self._path = checked_state(state), checked_path(path)
        self.resumed: Resumed | None = None
        """This is what `maybe_resume` last returned, also when `steps` called it."""
        self._pace = Pace(every, time.monotonic())
        keep, copies = checked_count(keep, "keep", 1, 10**9), checked_count(copies, "copies", 1, MAX_COPIES)
        seconds, comm = checked_timeout(timeout), find(comm)
        self._progress, self._stats, self._stop = Progress(), no_stats(), StopFlag()
        self._start: int | None = None
        self._has_stepped = self._has_warned_of_total = False
        self._last_total: int | None = None
        remember_all(self._state)
        with contextlib.ExitStack() as held:
            self._announcement = Announcement()
            held.callback(self._announcement.withdraw)
            # The program's thread and the writer's each need a channel of their own.
            self._front = held.enter_context(contextlib.closing(Channel(new_wire(comm, seconds), seconds)))
            self._back = held.enter_context(contextlib.closing(Channel(new_wire(comm, seconds), seconds)))
            self._site = Site(self._front, self._path)
            held.callback(self._site.release)
            self._site.replicate(copies, keep)
            held.callback(self._site.finish_copies, seconds)
            self._saver = Saver(
                self._front, self._back, self._site, keep, copies, self._progress, self._stats
            )
            held.callback(self._saver.release)
            for line in snapshots.of_generators(self._state) if self._front.rank == 0 else ():
                warn(line)
            held.callback(self._progress.tell, step=None)
            # A program that never closes still gets its last save finished, and its folder unlocked.
            self._finish = weakref.finalize(self, _finish, self._saver, held.pop_all(), os.getpid())

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
            return
        # SIGTERM, as after another rank has failed for want of this one, must not hide the error.
        self._stop.watch()
        if printed := self._stop.pending:
            print_error(error)
        with contextlib.suppress(CheckpointError):  # the program's own error matters more
            self._saver.settle()
        self._site.finish_copies(_COPY_TIMEOUT)
        is_shared = isinstance(error, CheckpointError | Stopped) and not isinstance(error, RankLost)
        if self._finish.alive and not is_shared:
            self._front.close(abruptly=True)
        try:
            with contextlib.suppress(CheckpointError):
                self._finish()
        finally:
            if self._stop.pending and not printed:
                print_error(error)
            self._stop.unwatch()

    def close(self) -> None:
        """Finish the save in progress, and unlock the folder."""
        try:
            self._finish()
        finally:
            self._stop.unwatch()

    def steps(self, total: int) -> Iterator[int]:
        """Resume, and count on to `total - 1`, saving between steps when due and after the last.

        After SIGTERM, all ranks save at the same step and raise `Stopped`, which exits with status 143.
        """
        return self._steps(checked_count(total, "the number of steps", 0, MAX_STEP))

    def _steps(self, total: int) -> Iterator[int]:
        self._check_open()
        self._stop.watch()
        finished = False
        try:
            if self._start is None:
                self.maybe_resume()
            self._progress.at(self._start or 0)
            self._check_total(total)
            for step in range(self._start or 0, total):
                yield step
                self._progress.at(step + 1)
                self._after(step + 1, is_last=step + 1 == total)
            finished = True
        finally:
            self._progress.tell(step=None)
            if not self._saver.busy:  # otherwise `close` does it, once the save is safe
                self._stop.unwatch(delayed=not finished)

    def _check_total(self, total: int) -> None:
        """Warn of a call for each epoch, with which every epoch but the first would silently be skipped."""
        last, self._last_total = self._last_total, total
        is_repeated = last is not None and 0 < total <= min(last, self._start or 0)
        if is_repeated and not self._has_warned_of_total and self._front.rank == 0:
            self._has_warned_of_total = True
            warn(
                f"steps({total}) gives no step, since the run is at step {self._start}. It counts from the "
                "start of the run, so call it once with the steps of all epochs"
            )

    def reached(self, step: int) -> None:
        """Report from the program's own loop that `step` steps are done. Save and stop as `steps` does."""
        self._stop.watch()
        self._progress.at(step := checked_count(step, "step", 0, MAX_STEP))
        self._after(step, is_last=False)

    def _after(self, step: int, is_last: bool) -> None:
        self._check_open()
        self._start, pace, saver = step, self._pace, self._saver
        is_due = is_last or pace.step_is_due(step)
        if not (pace.vote_is_due() or is_due or self._front.size == 1):
            return
        now, fatal = time.monotonic(), saver.fatal
        ballot = self._stop.raised, bool(fatal), saver.busy, pace.time_is_due(now), -pace.proposal(now)
        try:
            if not self._has_stepped:  # the first step makes much of a state, such as an optimizer's
                self._has_stepped = True
                saver.check(self._state, tolerates="lazy", at_chosen_steps=not pace.is_by_clock)
            stop, broken, busy, time_is_due, stride = self._front.vote("between steps", *ballot)
        except RankLost:
            # A rank that waits for a failed save seems lost here too. That save's error names the right one.
            with contextlib.suppress(SaveFailed):
                saver.settle()
            raise
        pace.voted(-stride, time.monotonic())
        if broken:
            with self._front.together("saving in the background"):
                if fatal:
                    raise fatal
        if stop:
            self._save_and_stop(step)
        if not busy:  # on any rank, so all learn of a failure at this step
            saver.settle()
        if is_due or (time_is_due and not busy):
            self.save(step)
        if is_last:
            saver.settle()

    def _save_and_stop(self, step: int) -> None:
        with contextlib.suppress(SaveFailed):
            self._saver.settle()
        self.save(step)
        saved = self._saver.settle()
        self._progress.tell(step=None, stopped=True)
        if saved and self._front.rank == 0:
            warn(f"stopping on SIGTERM, with step {step} saved")
        self._site.finish_copies(_COPY_TIMEOUT)
        self._stop.answer()
        self._announcement.withdraw()
        raise Stopped(step, saved)

    def maybe_resume(self) -> Resumed | None:
        """Restore the newest checkpoint that is whole for all ranks. `None` means that none exists.

        It also raises `Unstorable` if the state could not be saved, so that no training is wasted.
        """
        self.wait()
        site = self._site
        self.resumed = resumed = resume(self._front, site.disks, site.sources, self._state, site.damaged)
        self._start = resumed.step if resumed else 0
        self._pace.restart(self._start, time.monotonic())
        if resumed:
            self._progress.tell(resumed=resumed.step)
            self._stats["resumed_step"], self._stats["resume_seconds"] = resumed.step, resumed.seconds
            self._stats["bytes_read"] = resumed.bytes_read
        elif (site.owner.attempt > 1 or "HIRSEL_RESUME_FROM" in os.environ) and self._front.rank == 0:
            warn(f"attempt {site.owner.attempt} starts afresh: {quoted_path(self._path)} holds no checkpoint")
        self._saver.check(self._state, tolerates="unready")
        return resumed

    def save(self, step: int) -> None:
        """Copy the state and return, leaving the writing to the background. Waits for the save before."""
        self._check_open()
        self._saver.start(self._state, step := checked_count(step, "step", 0, MAX_STEP))
        self._pace.restart(step, time.monotonic())

    def wait(self) -> bool:
        """Wait for the latest save, and return whether it is committed. The third failure in a row raises."""
        self._check_open()
        return self._saver.settle()

    def stats(self) -> Stats:
        """Return this rank's counts and timings."""
        return self._stats.copy()

    def _check_open(self) -> None:
        if not self._finish.alive:
            raise BadRequest("this Checkpointer is closed")


def _finish(saver: Saver, held: contextlib.ExitStack[Any], pid: int) -> None:
    if threading.current_thread().name.startswith("hirsel-"):  # the garbage collector may run on any thread
        threading.Thread(target=_finish, args=(saver, held, pid), daemon=False).start()
    elif os.getpid() == pid:  # a forked child has no writer to wait for, and holds nothing
        with held:
            saver.settle()


def load(
    state: MutableMapping[Any, Any],
    path: Path | None = None,
    step: int | None = None,
    comm: Any = None,
    *,
    timeout: str | float = "30m",
) -> Resumed:
    """Restore just the keys of `state` from the newest usable checkpoint, or from the newest of `step`.

    It writes nothing and takes no lock, so it suits evaluation, or starting from another run's weights.
    """
    state, path, seconds = checked_state(state), checked_path(path), checked_timeout(timeout)
    step = None if step is None else checked_count(step, "step", 0, MAX_STEP)
    with contextlib.closing(Channel(new_wire(find(comm), seconds), seconds)) as channel:
        disks = [[rank] for rank in range(channel.size)]  # with no probe, each rank speaks for itself
        every_source = [sources.Folder(path), *served.further_sources(channel, path)]
        if resumed := resume(channel, disks, every_source, state, set(), whole=False, step=step):
            return resumed
    raise NoUsableCheckpoint(
        f"{quoted_path(path)} holds no checkpoint" + f" of step {step}" * (step is not None)
    )
