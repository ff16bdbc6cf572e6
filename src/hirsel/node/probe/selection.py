"""This module numbers NVIDIA's cards as CUDA does, and chooses which cards the node offers. It does no I/O.

A card is offered if the config names it and, for one of NVIDIA's, if CUDA_VISIBLE_DEVICES shows it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from hirsel.devices.nvidia import CUDA_VARIABLE, is_nvidia, is_nvidia_uuid
from hirsel.model.gpus.cards import Finding, cuda_uuid, is_index, selects
from hirsel.model.gpus.monitor_settings import HIDDEN_BY_VARIABLE, DeviceSettings
from hirsel.model.text import quoted
from hirsel.node.probe.health import Report


class Selection:
    """This holds the reports that are `offered`, why each other card is `left_out`, and any `warnings`."""

    def __init__(
        self, reports: Sequence[Report], settings: DeviceSettings, environment: Mapping[str, str]
    ) -> None:
        self._all = reports
        self.offered = list(reports)
        self.left_out: dict[str, str] = {}
        self.warnings: list[Finding] = []
        for report in reports:
            if report.forbidden:
                self._leave_out({report.card.uuid}, report.card.problem or "it is forbidden")
        if CUDA_VARIABLE in environment:
            self._keep_visible(environment[CUDA_VARIABLE], environment.get("CUDA_DEVICE_ORDER"))
        if settings.offer is not None:
            chosen = self._matching(settings.offer, "cards")
            self._leave_out({each.card.uuid for each in reports} - chosen, "[node] cards does not name it")
        self._leave_out(self._matching(settings.keep_back, "keep_back"), "[node] keep_back names it")

    def _leave_out(self, uuids: set[str], reason: str) -> None:
        self.left_out |= {each.card.uuid: reason for each in self.offered if each.card.uuid in uuids}
        self.offered = [each for each in self.offered if each.card.uuid not in uuids]

    def _warn(self, subject: str, text: str, advice: str) -> None:
        self.warnings.append(Finding("warning", subject, text, advice))

    def _keep_visible(self, value: str, order: str | None) -> None:
        nvidia = [report for report in self.offered if is_nvidia(report.card) and not report.card.for_guests]
        if not nvidia:
            return
        counted = counted_by_cuda(nvidia)
        entries = [entry.strip() for entry in value.split(",")] if value.strip() else []
        named = list(self._shown(entries, nvidia, counted))
        shown, slices = list(dict.fromkeys(card for card, _ in named)), {part for _, part in named}
        self.offered = [_with_instances(report, slices) for report in self.offered]
        hidden = {report.card.uuid for report in nvidia}.difference(shown)
        self._leave_out(hidden, HIDDEN_BY_VARIABLE + quoted(value))
        places = {uuid: place for place, uuid in enumerate(shown)}
        self.offered.sort(key=lambda report: places.get(report.card.uuid, len(places)))
        models = {each.card.model for each in counted if each.identified and not each.card.simulated}
        if shown and hidden and len(models) > 1 and order != "PCI_BUS_ID" and any(map(is_index, entries)):
            self._warn(
                CUDA_VARIABLE,
                "its indices were read in PCI order, but CUDA puts the fastest of unlike cards first",
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the cards by UUID.",
            )

    def _shown(
        self, entries: list[str], nvidia: list[Report], counted: list[Report]
    ) -> Iterator[tuple[str, str]]:
        """For each entry, yield a card's UUID, and either that again or one of its MIG instances'."""
        taken: set[str] = set()
        for entry in entries:
            if is_index(entry):
                found = [(each.card.uuid, each.card.uuid) for each in counted[int(entry) : int(entry) + 1]]
            elif is_nvidia_uuid(entry):
                found = [
                    (each.card.uuid, uuid)
                    for each in nvidia
                    for uuid in (each.card.uuid, *(instance.uuid for instance in each.card.instances))
                    if cuda_uuid(uuid).lower().startswith(entry.lower())
                ]
                if not found and not all(each.identified for each in nvidia):
                    continue  # it may be the card that has never answered, which must not hide the rest
            else:
                found = []
            if len(found) != 1 or found[0][1] in taken:
                if entry not in ("", "-1", "NoDevFiles"):  # the usual ways to end the list on purpose
                    why = "names no card" if not found else "is ambiguous" if found[1:] else "is a repeat"
                    text = f"{quoted(entry)} {why}, which ends the list"
                    self._warn(CUDA_VARIABLE, text, "Correct or unset the variable, and restart the pool.")
                return
            taken.add(found[0][1])
            yield found[0]

    def _matching(self, selectors: Sequence[str], key: str) -> set[str]:
        uuids: set[str] = set()
        for selector in selectors:
            found = {report.card.uuid for report in self._all if selects(selector, report.card)}
            if len(found) != 1:
                text = f"{quoted(selector)} matches {f'{len(found)} cards' if found else 'no card'}"
                self._warn(f"[node] {key}", text, "Name one card by its index, UUID or PCI address.")
            # In doubt, a card is not offered.
            if len(found) == 1 or key == "keep_back":
                uuids |= found
        return uuids


def counted_by_cuda(reports: Sequence[Report]) -> list[Report]:
    """Return the cards that an index in CUDA_VISIBLE_DEVICES counts, a sick one keeping its place.

    Simulated cards stand in for NVIDIA's only where there are none.
    """
    nvidia = [report for report in reports if is_nvidia(report.card) and not report.forbidden]
    return [report for report in nvidia if not report.card.simulated] or nvidia


def with_cuda_indices(reports: Sequence[Report]) -> list[Report]:
    """Number the cards up to the first that is sick, forbidden or cut up, which CUDA may or may not count."""
    nvidia = (report.card for report in reports if is_nvidia(report.card))
    uuids = {card.uuid for card in takewhile(lambda card: card.healthy and card.undivided, nvidia)}
    counted = (report.card.uuid for report in counted_by_cuda(reports))
    numbers = {uuid: number for number, uuid in enumerate(counted) if uuid in uuids}
    return [
        replace(each, card=replace(each.card, cuda_index=numbers.get(each.card.uuid))) for each in reports
    ]


def _with_instances(report: Report, named: set[str]) -> Report:
    """Keep only the named instances. A card that is shown only through those is not the pool's to cut."""
    card = report.card
    if card.uuid in named or not card.mig_mode:
        return report
    instances = tuple(instance for instance in card.instances if instance.uuid in named)
    return replace(report, card=replace(card, instances=instances, mig_profiles=(), cuts=()))
