"""This module runs the checks of the self-test in order, and gathers the report."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import hirsel
from hirsel.client.pool import InnerPool
from hirsel.model.errors import BadRequest, HirselError
from hirsel.model.text import counted
from hirsel.selftest import card_checks, job_checks, torch_checks
from hirsel.selftest.interrupts import Interrupts
from hirsel.selftest.pools import open_target
from hirsel.selftest.pythons import find_torches
from hirsel.selftest.results import CheckFailed, CheckResult, Report
from hirsel.selftest.session import Session

_CARD_FIELDS = (
    *("index", "model", "uuid", "pci_address", "memory_bytes", "used_bytes", "leased_bytes"),
    *("mig_mode", "mig_instances", "simulated", "problem"),
)
_AFTER_THE_FIRST_JOB = ("gang", "cancel", "checkpoint", *card_checks.CHECKS, *torch_checks.CHECKS)


def run_self_test(pool: InnerPool, config: str | None, on_progress: Callable[[str], None]) -> Report:
    """Try this machine, and clean up. `on_progress` is told the name of each check as it begins."""
    report = Report(_versions(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        with Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
            with interrupts.deferred():
                folder = Path(tempfile.mkdtemp(prefix="hirsel-doctor-"))
                cleanup.callback(_remove, folder, interrupts)
            on_progress("pool")
            target = cleanup.enter_context(open_target(pool, config, folder, interrupts))
            _run_checks(Session(target, folder, interrupts, report, on_progress))
    except KeyboardInterrupt:
        report.interrupted = True
    except BadRequest:  # a wrong config is the caller's mistake, as it is for any other command
        raise
    except (CheckFailed, HirselError) as error:
        report.checks.append(CheckResult("pool", None, "failed", str(error)))
    return report


def _remove(folder: Path, interrupts: Interrupts) -> None:
    with interrupts.deferred():
        shutil.rmtree(folder, ignore_errors=True)


def _versions() -> dict[str, str | None]:
    system = os.uname()
    return {
        "hirsel": hirsel.__version__,
        "python": " ".join(sys.version.split()),
        "kernel": f"{system.sysname} {system.release} {system.machine}",
        "libc": " ".join(platform.libc_ver()).strip() or None,
        **dict.fromkeys(("driver", "cuda", "pytorch")),
    }


def _run_checks(session: Session) -> None:
    _check_node(session)
    if torches := find_torches():
        session.report.versions["pytorch"] = torches[0].version
    if not job_checks.check_job(session):
        for name in _AFTER_THE_FIRST_JOB:
            session.skip(name, "no job has run")
        return
    job_checks.check_gang(session)
    job_checks.check_cancel(session)
    job_checks.check_checkpoint(session)
    card_checks.check_cards(session)
    torch_checks.check_torch(session, torches)


def _check_node(session: Session) -> None:
    """Describe the node in the report, and fail if its monitors report an error, such as a broken driver."""
    report, target = session.report, session.target
    report.node, report.temporary_pool = target.node, target.temporary
    report.checks.append(CheckResult("pool", None, "passed", target.description))
    with session.check("health") as check:
        cards = session.status()[1]["gpus"]
        report.cards = [{field: card[field] for field in _CARD_FIELDS} for card in cards]
        for name, field in (("driver", "driver_version"), ("cuda", "cuda_version")):
            report.versions[name] = next((c[field] for c in cards if c[field] and not c["simulated"]), None)
        findings = target.pool.request("GET", "/v1/findings")["findings"]
        report.findings = [each for each in findings if each["node"] == target.node and each["level"] != "ok"]
        if errors := [f"{x['subject']}: {x['text']}" for x in report.findings if x["level"] == "error"]:
            raise CheckFailed("; ".join(errors))
        check.text = f"node {target.node} offers {counted(len(cards), 'card')}, and reports no error"
