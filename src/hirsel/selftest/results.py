"""These are the results of the self-test, and the exceptions with which a check ends early."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

View = dict[str, Any]
"""A job, node or card as the pool's API describes it."""


class CheckFailed(Exception):
    """The check applies to this machine and does not hold."""


class CheckSkipped(Exception):
    """The check does not apply to this machine now. The message says why."""


class CheckResult(Struct, frozen=True):
    """This is the result of one check, on one card if `subject` names one."""

    name: str
    subject: str | None
    result: Literal["passed", "failed", "skipped"]
    text: str
    job: str | None = None
    last_lines: tuple[str, ...] = ()
    """The end of the job's output, which is kept only if the check failed."""


class Report(Struct):
    """A report holds all that the self-test found. Of the environment it has only CUDA_VISIBLE_DEVICES."""

    versions: dict[str, str | None]
    cuda_visible_devices: str | None
    node: str | None = None
    temporary_pool: bool = False
    cards: list[View] = []
    findings: list[View] = []
    """The notes, warnings and errors that plain `hirsel doctor` gives for the node."""
    checks: list[CheckResult] = []
    interrupted: bool = False

    @property
    def ran_a_job(self) -> bool:
        return any(check.name == "job" and check.result != "skipped" for check in self.checks)

    @property
    def passed(self) -> bool:
        """A self-test that was interrupted, or could run no job at all, has not passed."""
        failed = any(check.result == "failed" for check in self.checks)
        return self.ran_a_job and not failed and not self.interrupted
