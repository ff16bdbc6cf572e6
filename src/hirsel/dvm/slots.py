"""This module gives out a DVM's slots in order of asking, on as few hosts as will do. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from hirsel.model.errors import BadRequest
from hirsel.model.text import counted

Layout = Sequence[tuple[str, int]]
"""A layout lists hosts in rank order, each with its number of ranks."""


class Slots:
    """The count of taken slots on each host."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()

    def take(self, hosts: Mapping[str, int], ranks: int, nodes: int | None) -> Layout | None:
        """Take slots, or return `None` if the launch must wait. Raise if these hosts could never hold it."""
        if _lay_out(hosts, ranks, nodes) is None:
            spread = f" on {counted(nodes, 'host')}" if nodes else ""
            raise BadRequest(
                f"{counted(ranks, 'rank')}{spread} can never fit; "
                f"the cluster has {counted(sum(hosts.values()), 'slot')} on {counted(len(hosts), 'host')}"
            )
        layout = _lay_out({host: slots - self._taken[host] for host, slots in hosts.items()}, ranks, nodes)
        self._taken.update(dict(layout or ()))
        return layout

    def give_back(self, layout: Layout) -> None:
        self._taken -= Counter(dict(layout))


def _lay_out(free: Mapping[str, int], ranks: int, nodes: int | None) -> Layout | None:
    hosts = sorted((host for host in free if free[host] > 0), key=lambda host: -free[host])[:nodes]
    if sum(free[host] for host in hosts) < ranks or len(hosts) < (nodes or 0):
        return None
    counts = dict.fromkeys(hosts, 0)
    if nodes is None:
        for host in hosts:
            counts[host] = min(free[host], ranks)
            ranks -= counts[host]
    while ranks:
        for host in [host for host in hosts if counts[host] < free[host]][:ranks]:
            counts[host] += 1
            ranks -= 1
    return [(host, count) for host, count in counts.items() if count]
