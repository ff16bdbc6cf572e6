"""This module turns what is known of the node's cards into the survey that it reports. It does no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from hirsel.devices import Fault
from hirsel.model.gpus.cards import Card, Finding, Survey
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.text import counted
from hirsel.model.units import format_size
from hirsel.node.probe.health import Health, Report
from hirsel.node.probe.numbering import arranged
from hirsel.node.probe.selection import Selection, with_cuda_indices

_MIG_ADVICE = "Making instances needs privilege: run the agent as root, or give its user mig/config."
_MODE_ADVICE = "Root can change that with `nvidia-smi --compute-mode=DEFAULT`."
_VGPU_ADVICE = "Run the agent as root, or list vGPUs that were made beforehand in [node] vgpus."


def survey_of(
    health: Health, faults: Mapping[str, Fault], settings: DeviceSettings, environment: Mapping[str, str]
) -> Survey:
    reports = [_with_fault(report, faults.get(report.card.uuid)) for report in health.reports()]
    reports = list(map(_with_compute_mode, with_cuda_indices(arranged(reports))))
    selection = Selection(reports, settings, environment)
    of_cards = []
    offered = {report.card.uuid: report for report in selection.offered}
    for report in reports:
        finding = _finding(offered.get(report.card.uuid, report), selection.left_out.get(report.card.uuid))
        of_cards += [finding, *(Finding("note", finding.subject, note) for note in report.notes)]
    return Survey(
        cards=tuple(report.card for report in selection.offered),
        findings=(*health.findings(), *of_cards, *selection.warnings),
    )


def _with_fault(report: Report, fault: Fault | None) -> Report:
    if fault is None:
        return report
    problem = "; ".join(filter(None, (fault.text, report.card.problem)))
    advice = f"{fault.advice or ''} It gets no new job until you run `hirsel clear {fault.uuid}`.".strip()
    return replace(report, card=replace(report.card, problem=problem), advice=advice, monitor_down=False)


def _with_compute_mode(report: Report) -> Report:
    """Mark a card that admits no context as unhealthy, though CUDA still counts it."""
    if report.card.compute_mode != "prohibited" or report.card.problem or not report.card.undivided:
        return report
    card = replace(report.card, problem="its compute mode is prohibited, so no process can use it")
    return replace(report, card=card, advice=_MODE_ADVICE)


def _finding(report: Report, left_out: str | None) -> Finding:
    card = report.card
    subject = f"card {card.index}"
    facts = [
        card.model + (" (simulated)" if card.simulated else ""),
        format_size(card.memory_bytes) if card.memory_bytes else "size unknown",
        card.uuid,
    ]
    what = ", ".join(facts) if report.identified else f"a card that {report.monitor} cannot identify"
    if left_out:
        advice = report.advice if report.forbidden else None
        return Finding("note", subject, f"{what}, is not offered: {left_out}", advice)
    if card.problem:
        advice = report.advice or ""
        if "hirsel clear" not in advice:
            advice += f" It is tried again by itself, or at once with `hirsel clear {card.uuid}`."
        return Finding("error", subject, f"{what}, is unhealthy: {card.problem}", advice.strip())
    level, text, advice = _use_of(card)
    return Finding(level, subject, what + text, advice)


def _use_of(card: Card) -> tuple[Literal["ok", "note", "warning"], str, str | None]:
    if card.for_guests == "whole":
        return "ok", ", is bound to vfio-pci, and is offered to guests as passthrough", None
    if card.for_guests and card.cut_problem:
        return "warning", f", cannot make vGPUs: {card.cut_problem}", _VGPU_ADVICE
    if card.for_guests:
        return "ok", f", makes vGPUs of {counted(len(card.vgpu_types), 'type')} for guests", None
    if card.mig_profiles:
        return "ok", ", is cut into MIG instances on demand", None
    if profiles := ", ".join(instance.profile for instance in card.instances):
        return "note", f", offers only the MIG instances that it has: {profiles}", _MIG_ADVICE
    if card.mig_mode:
        return "warning", ", is in MIG mode with no instance, and runs nothing", _MIG_ADVICE
    if card.compute_mode == "exclusive":
        return "note", ", is in exclusive-process compute mode, so it runs one rank at a time", _MODE_ADVICE
    return "ok", "", None
