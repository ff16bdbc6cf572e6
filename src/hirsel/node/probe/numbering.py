"""This module merges monitors' reports into one list of cards, numbered in PCI order. It does no I/O."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from hirsel.node.probe.health import Report


def arranged(reports: Sequence[Report]) -> list[Report]:
    """Return one report for each card, in PCI order, with its index and its NVLinks from both ends."""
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
        card = replace(report.card, index=index, nvlink_peers=tuple(peers))
        numbered.append(replace(report, card=card))
    return numbered


def _in_pci_order(reports: Sequence[Report]) -> list[Report]:
    """Sort the reports by PCI address.

    Cards with no address come last, but one that never answered stays where its monitor lists it.
    """
    places: list[tuple[bool, int, str]] = []
    for at, report in enumerate(reports):
        if report.identified:
            address = report.card.pci_address or ""
            places.append((not address, len(address), address))  # a domain can outgrow four digits
        else:
            follows = at > 0 and reports[at - 1].monitor == report.monitor
            places.append(places[-1] if follows else (not _is_usable(report), 0, ""))
    return [reports[at] for at in sorted(range(len(reports)), key=places.__getitem__)]


def _is_usable(report: Report) -> bool:
    """Say whether the report's monitor knows how to give the card to a job, and does not just watch it."""
    return report.card.binding is None or bool(report.card.binding.vendor.variables)


def _merged(group: list[Report]) -> Report:
    """Merge into NVIDIA's report, or else the first that is usable. The others fill in what it lacks."""
    if len(group) == 1:
        return group[0]
    lead, *others = sorted(group, key=lambda each: (each.card.binding is not None, not _is_usable(each)))
    fields = asdict(lead.card)
    for other in others:
        fields |= {name: value for name, value in asdict(other.card).items() if fields[name] in (None, ())}
    # One monitor's report is enough, but no other can say what vGPUs a card holds.
    heard = [report for report in group if not report.monitor_down or report.card.for_guests] or group
    worst = next((report for report in heard if not report.card.healthy), heard[0])
    fields |= {"problem": worst.card.problem, "binding": lead.card.binding}
    notes = tuple(note for report in group for note in report.notes)
    return replace(lead, card=replace(lead.card, **fields), advice=worst.advice, notes=notes)
