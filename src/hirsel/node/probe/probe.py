"""This module drives the probe's children so that no card, however sick, holds up the others twice.

One long-lived child, the reader, reads whatever is well. What is sick is tried by a retrier: a fresh child,
one at a time, that nobody waits for.
"""

from __future__ import annotations

import asyncio
import os
import time
from pathlib import Path

from msgspec.structs import replace

from hirsel.devices.changes import Change
from hirsel.devices.monitor import RESET_ADVICE
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Card, Survey
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.gpus.vendors import Vendor
from hirsel.model.text import printable
from hirsel.node.probe.faults import FaultLog
from hirsel.node.probe.health import PROBE, Health
from hirsel.node.probe.process import Child
from hirsel.node.probe.protocol import Failed, Round, Scanned, Target
from hirsel.node.probe.survey import survey_of
from hirsel.node.probe.visibility import Visibility

MAX_UNKILLABLE = 32
_FRESH_SECONDS = 2.0
_CLOSE_SECONDS = 2.0

_CARD_ADVICE = f"Look for errors in `dmesg`. The card may need a reset. {RESET_ADVICE}"
_MONITOR_ADVICE = "Look for errors in `dmesg`. If the driver is only slow, raise [node] probe_deadline."
_PROBE_ADVICE = "Look at the pool's log and at `dmesg`. The probe is tried again by itself."


class Refused(HirselError):
    """A change was turned down, and so is known not to have been made."""


class Probe:
    """The probe reads and changes this node's cards, and never blocks on a driver.

    `seed` identifies the node, `state_file` keeps uncleared faults, and `folder` is for the monitors' own
    files.
    """

    def __init__(
        self, settings: DeviceSettings, seed: str, state_file: Path | None = None, folder: str | None = None
    ) -> None:
        self.changes = 0
        """This counts the changes that have been tried. A reading from before the last is out of date."""
        self._settings = settings
        self._round = Round(replace(settings, offer=None, keep_back=()), printable(seed), folder=folder)
        self._environment = dict(os.environ)
        self._health = Health(settings.deadline)
        self._log = FaultLog(state_file)
        self._visibility = Visibility()
        self._reader: Child | None = None
        self._recovered: set[Target] = set()
        """These sick targets have answered a retry, or were cleared, and wait for a new reader."""
        self._retrier: tuple[Child, Target] | None = None
        self._dying: dict[Child, Target | None] = {}
        """These children were killed and are not yet gone. Each is kept with what it was stuck in."""
        self._reading = asyncio.Lock()
        self._closed = settings.monitors == ()

    @property
    def sees_all(self) -> bool:
        """Say whether nothing is sick.

        If something is, a card that the last reading lacks may still be there.
        """
        return not self._health.sick()

    @property
    def vendors(self) -> list[Vendor]:
        """Return the vendors that this node's monitors have declared. Asking never waits for a reading."""
        return list(self._health.vendors.values())

    def start(self) -> None:
        """Begin the first round, so that it overlaps the caller's own start. Needs no event loop."""
        self._begin_round()

    async def read(self) -> Survey:
        """Read every card. A call that hangs delays this once, by the deadline."""
        async with self._reading:
            self._dying = {child: target for child, target in self._dying.items() if not child.reap()}
            self._collect_retry()
            await self._read_all()
            if self._recovered:
                # A reader that saw the sickness may hold dead handles, or an old library. The round above
                # collected its last faults.
                while self._recovered:
                    self._health.cure(self._recovered.pop())
                self._retire_reader(None)
                await self._read_all()
            self._start_retry()
            if self._log.unsaved:
                await asyncio.to_thread(self._log.save)
            survey = survey_of(self._health, self._log.faults, self._settings, self._environment)
            return self._visibility.annotate(survey)

    async def change(self, card: Card, change: Change) -> None:
        """Make or remove a slice of a card that has just been read, or raise `HirselError`."""
        async with self._reading:
            self.changes += 1
            reader, found = self._reader, self._health.changer_of(card)
            if card.problem or found is None or reader is None or reader.busy or reader.failure:
                raise Refused(f"card {card.index} cannot be changed: {card.problem or 'it does not answer'}")
            reader.ask(replace(self._round, only=found[0], change=(found[1], change)))
            await reader.finish()
            failures = _take_failures(reader)
            if reader.failure:
                self._blame(reader)
            if reader.failure or self._closed:
                raise HirselError(failures[-1].text if failures else "the agent is stopping")
            if failures:
                raise Refused(failures[0].text)

    def clear(self, uuid: str) -> None:
        """Forget a card's fault and its back-off. If it is still sick, the next read finds that anew."""
        self._recovered |= self._health.forget(uuid)
        self._log.clear(uuid)
        self._log.save()

    def close(self) -> None:
        """End the children and reap them, giving up on any that is stuck inside a driver."""
        self._closed = True
        self._retire_reader(None)
        if self._retrier:
            self._retire(*self._retrier)
            self._retrier = None
        give_up_at = time.monotonic() + _CLOSE_SECONDS
        for child in self._dying:
            child.reap(give_up_at - time.monotonic())
        self._log.save()

    def _begin_round(self) -> Child | None:
        if self._closed or not self._health.is_due(PROBE, time.monotonic()):
            return None
        self._health.cure(PROBE)
        if self._reader is None:
            self._reader = self._spawn(PROBE)
        if self._reader and not self._reader.busy and not self._reader.failure:
            self._reader.ask(replace(self._round, skip=self._health.sick()))
        return self._reader

    async def _read_all(self) -> None:
        """Run rounds until one is whole. Each that breaks off takes its culprit out of the next."""
        began = time.monotonic()
        while reader := self._begin_round():
            await reader.finish()
            if self._closed:
                return
            self._record(reader)
            if reader.failure:
                self._blame(reader)
            elif reader.asked_at > began - _FRESH_SECONDS:  # `start`, or a cancelled read, may be long ago
                return

    def _record(self, reader: Child) -> None:
        self._health.vendors |= reader.vendors
        for result in reader.take_results():
            self._health.record(result, time.monotonic())
            if isinstance(result, Scanned):
                for fault in result.scan.faults:
                    self._log.add(fault)

    def _blame(self, reader: Child) -> None:
        failure = _failure_of(reader)
        self._retire_reader(failure.target)
        # An old reader may have been killed while idle, or have tripped over one card while it scanned.
        # Only a fresh one's failure condemns a whole monitor.
        if failure.target.key is not None or not reader.rounds_done:
            self._health.sicken(failure, time.monotonic())

    def _start_retry(self) -> None:
        if self._retrier or self._closed:
            return
        target = self._health.next_retry(time.monotonic(), busy=self._dying.values())
        if target and (retrier := self._spawn(target)):
            retrier.ask(replace(self._round, only=target))
            self._retrier = (retrier, target)

    def _collect_retry(self) -> None:
        if self._retrier is None or not self._retrier[0].poll():
            return
        (retrier, target), self._retrier = self._retrier, None
        self._retire(retrier, target)
        failures = _take_failures(retrier)
        if target not in self._health.sick():
            return
        if failures and not (failures[0].forbidden and target.key is not None):
            self._health.sicken(replace(failures[0], target=target), time.monotonic())
        else:
            self._recovered.add(target)

    def _spawn(self, target: Target) -> Child | None:
        """Return a new child, or else `None`, with the reason held against the target."""
        if len(self._dying) >= MAX_UNKILLABLE:
            why = f"{len(self._dying)} earlier ones are stuck in a driver"
        else:
            try:
                return Child(self._environment)
            except OSError as error:
                why = error.strerror or str(error)
        self._health.sicken(
            Failed(target, f"no probe can be started: {why}", _PROBE_ADVICE), time.monotonic()
        )
        return None

    def _retire_reader(self, stuck_in: Target | None) -> None:
        if self._reader:
            self._retire(self._reader, stuck_in)
            self._reader = None

    def _retire(self, child: Child, stuck_in: Target | None) -> None:
        child.kill()
        self._dying[child] = stuck_in


def _take_failures(child: Child) -> list[Failed]:
    """Return the failures that a child reported, and last, how its round broke off if it did."""
    reported = [each for each in child.take_results() if isinstance(each, Failed)]
    return [*reported, _failure_of(child)] if child.failure else reported


def _failure_of(child: Child) -> Failed:
    if child.calling is None:
        return Failed(PROBE, f"the probe {child.failure}", _PROBE_ADVICE)
    target = child.calling.target
    if target.key is None:
        return Failed(target, f"the {target.monitor} monitor {child.failure}", _MONITOR_ADVICE)
    return Failed(target, f"the card {child.failure}", _CARD_ADVICE)
