"""This module tracks which monitors and cards are sick, and when to retry them. It has no I/O and no clock.

A card that has once been seen never drops out of the reports by itself: it stays, with a problem.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from hirsel.devices import Binding, Scan, Vendor, pci_address
from hirsel.devices.nvidia import NVIDIA, is_nvidia_uuid
from hirsel.model.gpus.cards import Card, Finding
from hirsel.node.probe.protocol import Answered, Failed, Result, Scanned, Target

PROBE = Target("")
"""This target stands for the child process itself, when it fails before it calls any monitor."""

_VANISHED = "the driver no longer lists the card"
_VANISHED_ADVICE = (
    "Look at `dmesg`; the node may need a reboot. If the card was removed on purpose, clear it."
)


class Report(Struct, frozen=True, kw_only=True):
    """This is what one monitor says of one card."""

    monitor: str
    card: Card
    advice: str | None = None
    notes: tuple[str, ...] = ()
    identified: bool = True
    """If this is false, the card has never answered, and its UUID is made up."""
    forbidden: bool = False
    monitor_down: bool = False
    """The problem is the monitor's, and says nothing of the card."""


@dataclass
class _Sickness:
    failure: Failed
    retry_at: float


@dataclass
class _Seen:
    """This is what one monitor has shown."""

    scan: Scan = field(default_factory=Scan)
    latest: dict[str, Answered | Failed] = field(default_factory=dict)
    """This holds this round's result for each key."""
    uuids: dict[str, str] = field(default_factory=dict)
    """This holds the card that last answered to each key. Keys can shift when a card disappears."""
    cards: dict[str, Card] = field(default_factory=dict)
    """This holds every card that has ever answered, by UUID."""


class Health:
    """This class holds the latest result of every monitor and card, and the back-off of the sick ones."""

    def __init__(self, deadline: float) -> None:
        self.vendors: dict[str, Vendor] = {}
        """This holds the vendor that each monitor has declared, whether or not any of its cards answers."""
        self._first_wait = min(deadline / 5, 2.0)
        self._longest_wait = self._first_wait * 30
        self._seen: dict[str, _Seen] = {}
        self._sick: dict[Target, _Sickness] = {}
        self._waits: dict[Target, tuple[float, float]] = {}
        """This holds each target's last wait and when it began.

        It outlasts a cure, to slow a card that relapses.
        """

    def record(self, result: Result, now: float) -> None:
        """Take in one result of an ordinary round."""
        target = result.target
        if isinstance(result, Scanned):
            seen = self._seen.setdefault(target.monitor, _Seen())
            seen.scan, seen.latest = result.scan, {}
            for sick in list(self._sick):
                if sick.monitor == target.monitor and sick.key not in result.scan.keys:
                    del self._sick[sick]
        elif isinstance(result, Answered):
            assert target.key is not None
            seen, card = self._seen[target.monitor], result.card
            seen.uuids = {key: uuid for key, uuid in seen.uuids.items() if uuid != card.uuid}
            seen.uuids[target.key] = card.uuid
            card = replace(card, pci_address=pci_address(card.pci_address or ""))
            seen.cards[card.uuid] = card
            seen.latest[target.key] = replace(result, card=card)
        elif result.forbidden and target.key is not None:
            self._seen[target.monitor].latest[target.key] = result
        else:
            self.sicken(result, now)

    def sicken(self, failure: Failed, now: float) -> None:
        """Leave the target out of ordinary rounds, and double its wait for a retry."""
        wait, since = self._waits.get(failure.target, (0.0, now))
        if failure.target not in self._sick and now - since > 10 * self._longest_wait:
            wait = 0.0
        wait = min(max(2 * wait, self._first_wait), self._longest_wait)
        self._waits[failure.target] = (wait, now)
        self._sick[failure.target] = _Sickness(failure, now + wait)

    def cure(self, target: Target) -> None:
        self._sick.pop(target, None)

    def forget(self, uuid: str) -> set[Target]:
        """Drop a card's back-off, or the card itself if it is no longer listed. Return its sick targets."""
        targets: set[Target] = set()
        for name, seen in self._seen.items():
            keys = [key for key in seen.scan.keys if seen.uuids.get(key, _made_up(name, key)) == uuid]
            if keys:
                targets |= {Target(name), *(Target(name, key) for key in keys)}
            elif seen.cards.pop(uuid, None):
                seen.uuids = {key: known for key, known in seen.uuids.items() if known != uuid}
        for target in targets:
            self._waits.pop(target, None)
        return targets & self._sick.keys()

    def changer_of(self, card: Card) -> tuple[Target, str] | None:
        """Say which monitor makes this card's slices, and the UUID that it knows the card by."""
        for name, seen in self._seen.items():
            for key, uuid in seen.uuids.items():
                own = seen.cards[uuid]
                same = uuid == card.uuid or (card.pci_address and own.pci_address == card.pci_address)
                if same and (own.for_guests if card.for_guests else own.mig_profiles):
                    return Target(name, key), uuid
        return None

    def sick(self) -> frozenset[Target]:
        return frozenset(self._sick)

    def is_due(self, target: Target, now: float) -> bool:
        return target not in self._sick or self._sick[target].retry_at <= now

    def next_retry(self, now: float, busy: Collection[Target | None]) -> Target | None:
        """Return the sick target that has been due the longest. A card waits while its monitor is down."""
        due = [
            target
            for target in self._sick
            if self.is_due(target, now)
            and target != PROBE
            and target not in busy
            and (target.key is None or Target(target.monitor) not in self._sick)
        ]
        return min(due, key=lambda target: self._sick[target].retry_at, default=None)

    def findings(self) -> Iterator[Finding]:
        """Yield what each monitor says, or why it says nothing."""
        for name, seen in self._seen.items():
            if not self._outage(name):
                yield from seen.scan.findings
        for target, sickness in self._sick.items():
            if target.key is None:
                failure = sickness.failure
                yield Finding("error", target.monitor or "probe", failure.text, failure.advice)

    def reports(self) -> list[Report]:
        return [
            replace(report, card=_with_vendor(report.card, name, self.vendors.get(name)))
            for name, seen in self._seen.items()
            for report in self._reports_of(name, seen)
        ]

    def _outage(self, monitor: str) -> Failed | None:
        sickness = self._sick.get(PROBE) or self._sick.get(Target(monitor))
        return sickness.failure if sickness else None

    def _reports_of(self, name: str, seen: _Seen) -> Iterator[Report]:
        outage = self._outage(name)
        unlisted = dict(seen.cards)
        for key in seen.scan.keys:
            target = Target(name, key)
            known = unlisted.pop(seen.uuids.get(key, ""), None)
            sickness = self._sick.get(target)
            latest = sickness.failure if sickness else seen.latest.get(key)
            if isinstance(latest, Failed):
                yield _silent(target, known, latest)
            elif latest is None or outage:
                yield _silent(target, known, outage or Failed(target, "the card has not been read yet"))
            else:
                yield Report(monitor=name, card=latest.card, notes=latest.notes)
        for card in unlisted.values():
            target = Target(name, card.uuid)
            yield _silent(target, card, Failed(target, _VANISHED, _VANISHED_ADVICE))


def _with_vendor(card: Card, monitor: str, declared: Vendor | None) -> Card:
    """Return the card with its vendor. Without a declared one it keeps `cuda:N`, as programs rely on that."""
    implied = NVIDIA if is_nvidia_uuid(card.uuid) else Vendor(monitor, device_type="cuda")
    binding = card.binding or Binding(declared or implied)
    name = binding.vendor.name
    return replace(card, vendor=name, binding=None if name == NVIDIA.name else binding)


def _silent(target: Target, known: Card | None, failure: Failed) -> Report:
    """Report a card that gave no readings, with what is remembered of it."""
    uuid = _made_up(target.monitor, target.key)
    card = replace(
        known or Card(uuid=uuid, model="unknown", memory_bytes=0, total_bytes=0),
        problem=failure.text,
        used_bytes=None,
        utilization=None,
        temperature_celsius=None,
        power_watts=None,
        processes=(),
    )
    return Report(
        monitor=target.monitor,
        card=card,
        advice=failure.advice,
        identified=known is not None,
        forbidden=failure.forbidden and known is None,
        monitor_down=failure.target.key is None,
    )


def _made_up(monitor: str, key: str | None) -> str:
    return f"unknown-{monitor}-{key}"
