"""This module runs the self-test for `hirsel doctor --run`, and prints its report."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

import msgspec

from hirsel.cli.printing import redraw, show_json, show_lines, table
from hirsel.client.pool import InnerPool
from hirsel.model.units import format_size
from hirsel.selftest.results import Report, View
from hirsel.selftest.runner import run_self_test

_VERSION_LABELS = {
    "hirsel": "Hirsel",
    "python": "Python",
    "kernel": "Kernel",
    "libc": "C library",
    "driver": "Driver",
    "cuda": "CUDA",
    "pytorch": "PyTorch",
}


def self_test(pool: InnerPool, config: str | None, as_json: bool) -> int:
    """Return the command's exit status."""
    try:
        report = run_self_test(pool, config, lambda name: _show_progress(f"hirsel: checking {name}"))
    finally:
        _show_progress("")
    if as_json:
        show_json({"passed": report.passed} | msgspec.to_builtins(report))
    else:
        show_lines([*table(list(_machine_rows(report))), "", *_check_lines(report), "", _summary(report)])
    return 130 if report.interrupted else int(not report.passed)


def _show_progress(text: str) -> None:
    if os.isatty(2):
        with contextlib.suppress(OSError):  # the terminal may have hung up
            redraw(text)


def _machine_rows(report: Report) -> Iterator[tuple[str, str]]:
    for name, label in _VERSION_LABELS.items():
        yield label, report.versions[name] or "not found"
    if report.cuda_visible_devices is not None:
        yield "Variables", f"CUDA_VISIBLE_DEVICES={report.cuda_visible_devices}"
    for card in report.cards:
        yield f"Card {card['index']}", _describe_card(card)
    for finding in report.findings:
        text = ". ".join(filter(None, [f"{finding['subject']}: {finding['text']}", finding["advice"]]))
        yield finding["level"].capitalize(), text


def _describe_card(card: View) -> str:
    facts = [card["model"] + " (simulated)" * card["simulated"], format_size(card["memory_bytes"])]
    if card["used_bytes"] is not None:
        facts.append(f"{format_size(card['used_bytes'])} in use")
    if card["mig_mode"]:
        facts.append("MIG: " + (" ".join(each["profile"] for each in card["mig_instances"]) or "no instance"))
    return ", ".join([*facts, card["uuid"]])


def _check_lines(report: Report) -> Iterator[str]:
    rows = [
        (
            "FAILED" if check.result == "failed" else check.result,
            check.name + (f" ({check.subject})" if check.subject else ""),
            check.text.replace("\n", " "),
        )
        for check in report.checks
    ]
    for check, line in zip(report.checks, table(rows), strict=True):
        yield line
        yield from (f"    job {check.job} | {printed}" for printed in check.last_lines)


def _summary(report: Report) -> str:
    counts = Counter(check.result for check in report.checks)
    tally = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    if report.interrupted:
        return f"The self-test was interrupted: {tally}."
    if not report.ran_a_job:
        return f"The self-test could run no job: {tally}."
    return f"The self-test {'passed' if report.passed else 'failed'}: {tally}."
