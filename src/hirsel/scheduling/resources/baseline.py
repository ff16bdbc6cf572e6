"""This module follows one card's readings over time, to tell what no single reading can.

A driver's list of processes does not explain all of a card's memory. The rest, here called unlisted, may be
a desktop, the driver's reserve, pages kept from an ended process, a job that the driver does not list, or a
stranger who is hidden from this node. Only when it appeared, and whether the card then computed, tells them
apart.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hirsel.model.gpus.cards import DISPLAY_PERCENT, Card, GpuProcess
from hirsel.model.records import DeviceAssignment
from hirsel.model.units import GIB

QUIET_SECONDS = 3.0
"""Unlisted memory counts as idle once its card has computed nothing for this long."""
_SAMPLE_SECONDS = 1.0
"""A card's utilisation covers about this much time before its reading."""
_DESKTOP_BYTES = 4 * GIB
"""This much unlisted memory is no surprise on an idle card. WSL2 shows about 3 GiB."""
_LARGEST_DESKTOP_BYTES = 8 * GIB
"""More than this, on an idle card whose processes are all listed with sizes, is taken for kept pages."""
_DAEMON_BYTES = GIB
_NOISE_PERCENT = 10
"""An idle card may show this utilisation with a display that is not listed."""


@dataclass(slots=True)
class Baseline:
    """A baseline is the part of a card's use that its leaseholders did not bring. It is never stored."""

    kept_bytes: int = 0
    """Unlisted memory that ended processes left behind, and that the next process can have."""
    freeing_bytes: int = 0
    """The part of `kept_bytes` that is so recent that the driver may still be freeing it."""
    prior_bytes: int = 0
    """The other unlisted memory that cannot be a leaseholder's, because it was there without them."""
    quiet_bytes: int = 0
    """The part of `prior_bytes` that has been seen on a card that computed nothing."""
    idle_bytes: int = 0
    """The part of `quiet_bytes` that has been so for `QUIET_SECONDS`."""
    hidden_work: bool = False
    """The card has just computed, with no lease and no computing process to explain it."""
    arrived_during: dict[int, frozenset[int]] = field(default_factory=dict)
    """By pid, the grants that held a process's slice when it was first listed. Bystanders are left out."""
    _last: Card | None = None
    _last_unlisted: int = 0
    _read_at: float = -math.inf
    _kept_since: float = -math.inf
    _quiet_since: float = -math.inf
    _came_unleased: bool = False
    _hidden_at: float = -math.inf
    _explained_until: float = -math.inf

    @property
    def desktop_bytes(self) -> int:
        """The unlisted memory that fractions leave out. A desktop that has just appeared counts at once."""
        appeared = not self.idle_bytes and not self.hidden_work and self.quiet_bytes <= _DESKTOP_BYTES
        return self.quiet_bytes if appeared else self.idle_bytes

    def update(
        self,
        card: Card,
        held: Sequence[tuple[int, DeviceAssignment]],
        unmeasured: bool,
        now: float,
        tolerance: int,
    ) -> None:
        """Take in a reading. `unmeasured` says that the listed sizes may omit some leaseholder's use."""
        since = max(self._read_at, now - _SAMPLE_SECONDS)
        self.arrived_during = {
            each.pid: self.arrived_during[each.pid]
            if each.pid in self.arrived_during
            else frozenset(grant for grant, lease in held if lease.uuid == (each.instance or card.uuid))
            for each in card.processes
            if not each.bystander
        }
        all_unlisted = card.unlisted_bytes
        self._follow_kept_pages(card, all_unlisted - self._last_unlisted, since, tolerance)
        unlisted = all_unlisted - self.kept_bytes
        self.prior_bytes = min(self.prior_bytes, unlisted) if unmeasured else unlisted
        computing = [each for each in card.processes if not may_be_display(each)]
        if held or unmeasured or computing:
            self._explained_until = math.inf
        else:
            self._explained_until = min(self._explained_until, now + _SAMPLE_SECONDS)

        busy = _is_busy(card, all_unlisted)
        # Waiting is for memory that has just come, and a desktop was there before the pool.
        found_there = self._last is None and self.prior_bytes <= _DESKTOP_BYTES
        if busy and now >= self._explained_until:
            self._hidden_at = self._quiet_since = now
            self.prior_bytes, self.kept_bytes, self.quiet_bytes = all_unlisted, 0, 0
        elif busy and not card.keeps_pages and not (found_there and _shows_every_process(card)):
            if self.quiet_bytes > _DESKTOP_BYTES:  # the work may be this memory's, after all
                self.quiet_bytes = self.idle_bytes
        elif all(each.memory_bytes for each in computing) and _could_be_idle(card, self.prior_bytes):
            if self.prior_bytes > self.quiet_bytes + tolerance and not found_there:
                self._quiet_since, self._came_unleased = since, not held
            self.quiet_bytes = self.prior_bytes

        self.quiet_bytes = min(self.quiet_bytes, self.prior_bytes)
        settled = now - self._quiet_since >= QUIET_SECONDS
        # Beside a lease, a hidden stranger who went on to compute would never be noticed.
        alone = self._came_unleased or not held
        if settled and alone and self.quiet_bytes > _LARGEST_DESKTOP_BYTES and _shows_every_process(card):
            self._take_for_kept_pages()
        self.idle_bytes = self.quiet_bytes if settled else min(self.idle_bytes, self.quiet_bytes)
        freeing = now - self._kept_since < QUIET_SECONDS
        self.freeing_bytes = min(self.freeing_bytes, self.kept_bytes) if freeing else 0
        self.hidden_work = now - self._hidden_at < QUIET_SECONDS
        self._last, self._last_unlisted, self._read_at = card, all_unlisted, now

    def _take_for_kept_pages(self) -> None:
        """Move the quiet memory to `kept_bytes`, except for a desktop that was there before it."""
        desktop = self.idle_bytes if self.idle_bytes <= _DESKTOP_BYTES else 0
        pages, self.quiet_bytes = self.quiet_bytes - desktop, desktop
        self.kept_bytes += pages
        self.prior_bytes -= pages

    def _follow_kept_pages(self, card: Card, growth: int, since: float, tolerance: int) -> None:
        if self._last is None or growth == 0:
            return
        pids = {each.pid for each in card.processes}
        ended = sum(each.memory_bytes or 0 for each in self._last.processes if each.pid not in pids)
        if growth < 0:
            self.kept_bytes = max(0, self.kept_bytes + growth)
        elif (left := min(ended, growth)) > tolerance:
            self.kept_bytes += left
            self.freeing_bytes += left
            self._kept_since = since


def may_be_display(process: GpuProcess) -> bool:
    """Say whether a process only draws, or draws and computes as little as a remote-display daemon does."""
    if process.ticket is not None:
        return False
    slight = (process.memory_bytes or 0) <= _DAEMON_BYTES and (process.utilization or 0) <= DISPLAY_PERCENT
    return process.graphics or (process.also_graphics and slight)


def _shows_every_process(card: Card) -> bool:
    return card.process_list == "complete" and all(each.memory_bytes is not None for each in card.processes)


def _is_busy(card: Card, unlisted_bytes: int) -> bool:
    large = unlisted_bytes > _DESKTOP_BYTES
    if card.utilization is None:
        return large
    if any(map(may_be_display, card.processes)):
        return card.utilization > DISPLAY_PERCENT
    return card.utilization > (0 if large else _NOISE_PERCENT)


def _could_be_idle(card: Card, unlisted_bytes: int) -> bool:
    """Where the driver hides processes or their sizes, more than a desktop's memory is a resting process."""
    if unlisted_bytes <= _DESKTOP_BYTES or card.keeps_pages:
        return True
    if any(each.memory_bytes is None for each in card.processes):
        return unlisted_bytes <= card.memory_bytes // 2
    return card.process_list == "complete"
