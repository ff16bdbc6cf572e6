"""The programs use these functions to report to the self-test."""

from __future__ import annotations

import json
import signal
import sys

_LONGEST_LIFE = 600


def report(step: str, **facts: object) -> None:
    sys.stdout.write(json.dumps({"step": step, **facts}) + "\n")
    sys.stdout.flush()


def limit_lifetime() -> None:
    """Have the kernel end this process in time, in case the self-test is suspended while it holds a card."""
    signal.alarm(_LONGEST_LIFE)
