"""These functions write times, sizes and accounts as Slurm does."""

from __future__ import annotations

import grp
import os
import pwd
import time
from functools import cache

from hirsel.slurm_commands.errors import note

MIB = 2**20
UNITS = "KMGTP"
_ISO = "%Y-%m-%dT%H:%M:%S"


def timestamp(at: float | None, unknown: str = "Unknown") -> str:
    return unknown if at is None else time.strftime(_time_format(), time.localtime(at))


@cache
def _time_format() -> str:
    chosen = os.environ.get("SLURM_TIME_FORMAT") or "standard"
    if "%" not in chosen and chosen != "standard":
        note(f"SLURM_TIME_FORMAT={chosen} is not supported, so times are in the standard format")
    return chosen if "%" in chosen else _ISO


def short_duration(seconds: float | None, unlimited: str = "UNLIMITED") -> str:
    """Write `0:03`, `1:00:03` or `1-00:00:03`, as `squeue` does."""
    if seconds is None:
        return unlimited
    minutes, second = divmod(max(0, int(seconds)), 60)
    if minutes < 60:
        return f"{minutes}:{second:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes < 1440 else duration(seconds)


def duration(seconds: float | None) -> str:
    """Write `00:00:03` or `1-00:00:03`, as `sacct` and `scontrol` do."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(0, int(seconds)), 86400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def cpu_time(seconds: float | None) -> str:
    """Write `00:01.250` below an hour."""
    if not seconds or seconds >= 3600:
        return duration(seconds or 0)
    minutes, milliseconds = divmod(int(seconds * 1000), 60_000)
    return f"{minutes:02}:{milliseconds / 1000:06.3f}"


def size(count: int, least: str = "M") -> str:
    """Write bytes in the largest unit that divides them, and rounded up to the `least` unit."""
    at = UNITS.index(least)
    amount = -(-count // 1024 ** (at + 1))
    while amount and not amount % 1024 and at < len(UNITS) - 1:
        amount, at = amount // 1024, at + 1
    return f"{amount}{UNITS[at]}" if amount else "0"


def tres(cpus: int, memory_bytes: int, nodes: int | None, gpus: int) -> str:
    """List resources as Slurm's *trackable resources*."""
    amounts = {"cpu": cpus, "mem": memory_bytes and size(memory_bytes), "node": nodes, "gres/gpu": gpus}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


@cache
def account_of(user: str) -> tuple[str, str, str]:
    """Return a user's id, group and group id, as this machine knows them."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return "N/A", "N/A", "N/A"
    try:
        group = grp.getgrgid(account.pw_gid).gr_name
    except KeyError:
        group = str(account.pw_gid)
    return str(account.pw_uid), group, str(account.pw_gid)
