"""This module reads signals as people name them, for `hirsel signal` and `--signal`."""

from __future__ import annotations

import re
import signal

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.text import quoted
from hirsel.model.units import format_duration, parse_duration

_NUMBERS = {name.removeprefix("SIG"): int(number) for name, number in signal.Signals.__members__.items()}


def parse_signal(value: object) -> int:
    """Return the number of a signal that is written `USR1`, `SIGUSR1`, `usr1` or `10`."""
    name = str(value).strip().upper().removeprefix("SIG")
    if re.fullmatch(r"[0-9]{1,2}", name) and int(name) in signal.valid_signals():
        return int(name)
    if name not in _NUMBERS:
        raise BadRequest(f"{quoted(value)} is not a signal{did_you_mean(name, _NUMBERS)}")
    return _NUMBERS[name]


def signal_name(number: int) -> str:
    """Return a name such as `USR1`, or the number itself for a signal that has none."""
    return signal.Signals(number).name.removeprefix("SIG") if number in _NUMBERS.values() else str(number)


def parse_timed_signal(value: object) -> tuple[int, float]:
    """Return the signal of `--signal SIGNAL@DURATION`, and the seconds before the time limit."""
    name, at, duration = str(value).partition("@")
    if not at:
        raise BadRequest(f"--signal {quoted(value)} must say how long before the time limit, as in USR1@5m")
    if not (seconds := parse_duration(duration, "--signal's duration")):
        raise BadRequest(f"--signal {quoted(value)} leaves no time before the limit")
    return parse_signal(name), seconds


def check_timed_signal(timed: tuple[int, float] | None, time_limit: float | None) -> None:
    """Refuse a `--signal` that would never be sent, or would be sent as the job starts."""
    if timed is None:
        return
    if time_limit is None:
        raise BadRequest("--signal is sent before the time limit, and the job has none; give it a --time")
    if timed[1] >= time_limit:
        raise BadRequest(
            f"--signal is to come {format_duration(timed[1])} before the time limit, "
            f"but that limit is only {format_duration(time_limit)}"
        )
