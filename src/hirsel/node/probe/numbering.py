"""Merges monitors' reports into one list of cards, and numbers them as PCI and CUDA do. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import asdict, replace

from hirsel.node.probe.health import Report


def arranged(reports: Sequence[Report]) -> list[Report]:
    """One report for each card, in PCI order, with its index and its NVLinks from both ends."""
    same_card: dict[str, list[Report]] = {}
    for report in _in_pci_order(reports):
        same_card.setdefault(report.card.pci_address or report.card.uuid, []).append(report)
    merged = [_merged(group) for group in same_card.values()]
    links = {(report.card.uuid, peer) for report in merged for peer in report.card.nvlink_peers}
    links |= {(far, near) for near, far in links}
    numbered = []
    for index, report in enumerate(merged):
        peers = [
            other.card.uuid for other in merged if links and (report.card.uuid, other.card.uuid) in links
        ]
        card = replace(report.card, index=index, cuda_index=None, nvlink_peers=tuple(peers))
        numbered.append(replace(report, card=card))
    return numbered


def counted_by_cuda(reports: Sequence[Report]) -> list[Report]:
    """The cards that an index in CUDA_VISIBLE_DEVICES counts, a sick one keeping its place.

    Simulated cards stand in for NVIDIA's only where there are none.
    """
    nvidia = [report for report in reports if is_nvidia(report) and not report.forbidden]
    return [report for report in nvidia if not report.card.simulated] or nvidia


def is_nvidia(report: Report) -> bool:
    return report.monitor == "nvml" or report.card.uuid.startswith("GPU-")


def with_cuda_indices(reports: Sequence[Report]) -> list[Report]:
    """Number the cards up to the first that is sick, forbidden or cut up, which CUDA may or may not count."""
    certain = takewhile(lambda each: each.card.healthy and each.card.undivided, filter(is_nvidia, reports))
    uuids = {report.card.uuid for report in certain}
    counted = (report.card.uuid for report in counted_by_cuda(reports))
    numbers = {uuid: number for number, uuid in enumerate(counted) if uuid in uuids}
    return [
        replace(each, card=replace(each.card, cuda_index=numbers.get(each.card.uuid))) for each in reports
    ]


def _in_pci_order(reports: Sequence[Report]) -> list[Report]:
    """Cards with no address come last, but one that never answered stays where its monitor lists it."""
    places: list[tuple[bool, int, str]] = []
    for at, report in enumerate(reports):
        if report.identified:
            address = report.card.pci_address or ""
            places.append((not address, len(address), address))  # a domain can outgrow four digits
        else:
            follows = at > 0 and reports[at - 1].monitor == report.monitor
            places.append(places[-1] if follows else (False, 0, "") if is_nvidia(report) else (True, 0, ""))
    return [reports[at] for at in sorted(range(len(reports)), key=places.__getitem__)]


def _merged(group: list[Report]) -> Report:
    """The report with NVIDIA's UUID leads, or else the first. The others fill in what it lacks."""
    if len(group) == 1:
        return group[0]
    lead, *others = sorted(group, key=lambda report: not is_nvidia(report))
    fields = asdict(lead.card)
    for other in others:
        fields |= {name: value for name, value in asdict(other.card).items() if fields[name] in (None, ())}
    # One monitor's word will do, but no other can say what vGPUs a card holds.
    heard = [report for report in group if not report.monitor_down or report.card.for_guests] or group
    worst = next((report for report in heard if not report.card.healthy), heard[0])
    fields["problem"] = worst.card.problem
    notes = tuple(note for report in group for note in report.notes)
    return replace(lead, card=replace(lead.card, **fields), advice=worst.advice, notes=notes)
