"""A session is one run of the self-test. It gives the checks their jobs, and records their results."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hirsel.model.errors import HirselError
from hirsel.model.units import MIB
from hirsel.scheduling.resources.baseline import QUIET_SECONDS
from hirsel.selftest.interrupts import Interrupts
from hirsel.selftest.jobs import CheckJob, submitted
from hirsel.selftest.placement import IDLE_DRIFT, SharePlan, plan_share, share_request, why_no_job_starts
from hirsel.selftest.pools import Target
from hirsel.selftest.results import CheckFailed, CheckResult, CheckSkipped, Report, View
from hirsel.selftest.waiting import polls

_READING_DELAY = 1.0
"""A reading takes less than this many seconds to reach the controller, unless a card is sick."""
_READING_TIMEOUT = 8.0
"""This many seconds are allowed for a change to show in the pool, beyond the time between readings."""


def program(name: str, *arguments: str) -> list[str]:
    """Return the command that runs one of `programs` with Hirsel's own Python."""
    return [sys.executable, "-P", "-m", f"hirsel.selftest.programs.{name}", *arguments]


@dataclass
class Check:
    """This is a check in progress. Its body sets `text` to say what held, or raises."""

    name: str
    subject: str | None
    jobs: contextlib.ExitStack
    """These end with the check."""
    job: CheckJob | None = None
    """The report shows this job's last lines if the check fails."""
    text: str | None = None


class Session:
    """The checks share one session, which knows the pool and which of its cards they may use."""

    def __init__(
        self,
        target: Target,
        folder: Path,
        interrupts: Interrupts,
        report: Report,
        on_progress: Callable[[str], None],
    ) -> None:
        self.target, self.folder, self.report = target, folder, report
        self._interrupts, self._on_progress = interrupts, on_progress
        self.reading_timeout = _READING_TIMEOUT + 2 * target.settings.probe_every
        self._began_at = time.monotonic()
        self.usable_cards: dict[str, View] = {}
        """These whole cards were free, and CUDA opened each as leased. The views are from before that."""

    @contextlib.contextmanager
    def check(self, name: str, subject: str | None = None, job: CheckJob | None = None) -> Iterator[Check]:
        """Record how the block ends. A block that sets no text and raises nothing records nothing."""
        self._on_progress(name)
        with contextlib.ExitStack() as jobs:
            check = Check(name, subject, jobs, job)
            try:
                yield check
            except CheckSkipped as reason:
                self._record(check, "skipped", str(reason))
            except (CheckFailed, HirselError) as error:
                self._record(check, "failed", str(error))
            else:
                if check.text:
                    self._record(check, "passed", check.text)

    def _record(self, check: Check, result: Literal["passed", "failed", "skipped"], text: str) -> None:
        job = check.job
        last_lines = job.last_lines() if job and result == "failed" else ()
        self.report.checks.append(
            CheckResult(check.name, check.subject, result, text, job.id if job else None, last_lines)
        )

    def skip(self, name: str, reason: str, subject: str | None = None) -> None:
        self.report.checks.append(CheckResult(name, subject, "skipped", reason))

    def status(self) -> tuple[View, View]:
        """Return the pool's status, and this machine's node in it."""
        status = self.target.pool.status()
        for node in status["nodes"]:
            if node["name"] == self.target.node:
                return status, node
        raise CheckFailed(f"node {self.target.node} has left the pool")

    def settled_status(self) -> tuple[View, View]:
        """Return `status` once even a new pool has had the time to tell kept pages from a stranger's work."""
        for _ in polls(QUIET_SECONDS + 1, self._began_at):
            status, node = self.status()
            if not any(card["foreign_bytes"] for card in node["gpus"]):
                break
        return status, node

    def card(self, uuid: str) -> View:
        """Return the latest reading of a card."""
        for card in self.status()[1]["gpus"]:
            if card["uuid"] == uuid:
                return dict(card)
        raise CheckFailed(f"the monitor no longer finds the card {uuid}")

    def await_next_reading(self) -> None:
        """Let the cards be read again. The latest reading may be from while a job was taking its memory."""
        time.sleep(self.target.settings.probe_every + _READING_DELAY)

    def submit(self, check: Check, command: Sequence[str], **options: Any) -> CheckJob:
        """Submit a job that ends with the check. Nothing is submitted to a node that has no room for it."""
        if obstacle := why_no_job_starts(self.status()[1], options.get("ranks", 1)):
            raise CheckSkipped(obstacle)
        name = f"doctor-{check.name}"
        options = {"name": name, "checkpoint_dir": str(self.folder / name)} | options
        check.job = check.jobs.enter_context(
            submitted(self.target, self.folder, self._interrupts, command, options)
        )
        return check.job

    def free_cards(self, least: int = 1) -> list[View]:
        """Return the usable cards that are still free, largest first, or skip the check for lack of them.

        A card shows the memory of the last check's job until its next reading, so this waits for that.
        """
        if len(self.usable_cards) < least:
            which = "a free card" if least == 1 else f"{least} free cards"
            raise CheckSkipped(
                f"it needs {which} outside MIG mode, and every such card to pass the card check"
            )
        for _ in polls(self.reading_timeout):
            unleased = [
                card
                for card in self.status()[1]["gpus"]
                if card["uuid"] in self.usable_cards and card["healthy"] and not card["leased_bytes"]
            ]
            free = [card for card in unleased if self._is_as_it_was(card)]
            if len(free) == len(unleased):
                break
        if len(free) < least:
            raise CheckSkipped("the cards that were free are now in use")
        return sorted(free, key=lambda card: -card["memory_bytes"])

    def _is_as_it_was(self, card: View) -> bool:
        """Say whether a card is still idle. `used_bytes` cannot tell, as some keep ended processes' pages."""
        before = self.usable_cards[card["uuid"]]
        return all(card[key] <= before[key] + IDLE_DRIFT for key in ("excess_bytes", "foreign_bytes"))

    def plan_share(self, card: View, wanted: int, least: int) -> SharePlan:
        """Plan a share on a free card like `card`, or skip the check if none can be steered there."""
        free = [each["uuid"] for each in self.free_cards()]
        if (plan := plan_share(self.status()[1], card, free, wanted, least)) is None:
            raise CheckSkipped("no share of the size that it needs would be sure to land on a free card")
        return plan

    def submit_share(
        self, check: Check, command: Sequence[str], card: View, wanted: int, least: int = MIB
    ) -> CheckJob:
        """Run a job on a share of a free card like `card`. It must use no GPU before its first command."""
        free, node = [each["uuid"] for each in self.free_cards()], self.status()[1]
        plan = self.plan_share(card, wanted, least)
        filler = self.submit(check, program("basic", "wait"), **share_request(node, card, plan.filler))
        filler.send("wait")
        job = self.submit(check, command, **share_request(node, card, plan.share))
        lease = job.lease()
        if lease["card_uuid"] not in free or set(self.card(lease["card_uuid"])["jobs"]) - {filler.id, job.id}:
            raise CheckSkipped("the pool put the share on a card that others use, so it was not tried")
        check.subject = subject_of(lease)
        return job


def subject_of(lease: View) -> str:
    """Name a leased card or MIG instance for the report."""
    return f"card {lease['index']}" + (f" {lease['profile']}" if lease["kind"] == "mig" else "")
