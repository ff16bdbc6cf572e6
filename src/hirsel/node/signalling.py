"""The agent sends the signals of `hirsel signal` itself, so they also reach an earlier keeper's ranks."""

from __future__ import annotations

import contextlib
import os

import psutil

from hirsel.home.users import account_of
from hirsel.model.errors import HirselError
from hirsel.model.messages import Signal, Signalled
from hirsel.node.keeper_router import Keepers


async def send_to_ranks(order: Signal, keepers: Keepers) -> Signalled:
    """Signal each process that its keeper still knows as that rank's, and that its user could signal."""
    known, _ = await keepers.identify(list(order.ranks))
    instead = {each.pid: each.signal_pid for each in (await keepers.running_ranks())[0]}
    count = 0
    for pid, rank in order.ranks.items():
        with contextlib.suppress(OSError, psutil.Error, HirselError):
            target = instead.get(pid) or pid
            if known.get(pid) == rank and (order.user is None or _belongs_to(target, order.user)):
                os.kill(target, order.number)
                count += 1
    return Signalled(order.call, count)


def _belongs_to(pid: int, user: str) -> bool:
    return psutil.Process(pid).uids().real == account_of(user).uid
