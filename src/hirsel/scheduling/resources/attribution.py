"""This module divides a card's used memory among leaseholders, desktop and outsiders, each byte once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hirsel.model.gpus.cards import Card, GpuProcess
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.baseline import Baseline, may_be_display

GRAPHICS_PART = 0.25
"""A desktop may draw with this much of a card before the card stops counting as free."""
_NO_SIZE = "the driver gives no size for the job's processes"
_HOST_PIDS = "the driver lists pids that do not exist there, as in a container"
_NO_DESCENDANT = "the process on the card descends from no rank, as under `docker run`"
_NOT_LISTED = "the driver does not list the job's processes"

GrantOf = Callable[[int], int | None]


@dataclass(frozen=True, slots=True)
class CardUse:
    """This is what one reading of a card adds to the card's leases."""

    foreign_bytes: int = 0
    """The memory that is used outside any lease, the desktop's included."""
    desktop_bytes: int = 0
    """The part of `foreign_bytes` with which nobody computes."""
    excess_bytes: int = 0
    """The memory that the pool's ranks use beyond their leases, or that is not yet free after its process."""
    disturbed: bool = False
    """Someone outside the pool works on the card, so it cannot be given out whole."""
    foreign_context: bool = False
    """A process outside the pool has a CUDA context on the card."""
    freeing: bool = False
    """The driver has yet to free the memory of a process that has ended."""
    unattributed: dict[int, str] = field(default_factory=dict)
    """By grant, the reason why its use of the card cannot be measured."""
    presumed: frozenset[int] = frozenset()
    """The pids that are taken for a leaseholder's, though they descend from no rank."""


NO_USE = CardUse()


def measured_grants(card: Card, grant_of: GrantOf) -> dict[int | None, bool]:
    """Say, for each grant with a listed process, whether all its processes have a size."""
    measured: dict[int | None, bool] = {}
    for each in card.processes:
        if each.ticket is not None:
            grant = grant_of(each.ticket)
            measured[grant] = measured.get(grant, True) and bool(each.memory_bytes)
    return measured


def attribute(
    card: Card,
    granted: Sequence[tuple[int, DeviceAssignment]],
    lent_bytes: int,
    baseline: Baseline,
    grant_of: GrantOf,
    tolerance: int,
) -> CardUse:
    measured = measured_grants(card, grant_of)
    unused: dict[int | None, int] = {}  # below 0 for an excess; an ended attempt has the grant `None`
    absent: set[int] = set()
    unattributed: dict[int, str] = {}
    for grant, lease in granted:
        unused[grant] = unused.get(grant, 0) + lease.memory_bytes
        if grant not in measured:
            absent.add(grant)
        elif not measured[grant]:
            unattributed[grant] = _NO_SIZE

    display: list[GpuProcess] = []
    presumed: list[GpuProcess] = []
    claims: list[tuple[set[int], int]] = []
    strangers: list[GpuProcess] = []
    for each in card.processes:
        if each.ticket is not None:
            holder = grant_of(each.ticket)
            unused[holder] = unused.get(holder, 0) - (each.memory_bytes or 0)
        elif each.graphics or (may_be_display(each) and not baseline.hidden_work):
            display.append(each)
        elif owners := absent.intersection(baseline.arrived_during.get(each.pid, ())):
            # It came during the lease of a job that shows no process, as a container's does.
            presumed.append(each)
            claims.append((owners, each.memory_bytes or 0))
            unattributed |= dict.fromkeys(owners, _HOST_PIDS if each.user is None else _NO_DESCENDANT)
        else:
            strangers.append(each)

    # Memory with no known owner is the leaseholders' own, as far as their leases go.
    claimed = _covered_bytes(claims, unused) if claims else 0
    arrived = max(0, card.unlisted_bytes - baseline.kept_bytes - baseline.prior_bytes)
    absorbed = min(arrived, _unused_by(absent.union(unattributed), unused) - claimed)
    if card.process_list == "none" or (arrived > tolerance and not unattributed):
        unattributed = dict.fromkeys(absent, _NOT_LISTED) | unattributed

    drawn = min(_bytes_of(display), int(card.memory_bytes * GRAPHICS_PART))
    work = _bytes_of((*strangers, *presumed, *display)) - claimed - drawn
    work += arrived - absorbed + baseline.prior_bytes - baseline.idle_bytes
    work = max(0, work - lent_bytes)  # the pool does not start an external lease's processes
    idle, desktop = (0, 0) if card.keeps_pages else (baseline.idle_bytes, baseline.desktop_bytes)
    excess = baseline.freeing_bytes - sum([size for size in unused.values() if size < 0])
    freeing = None in measured or baseline.freeing_bytes > 0
    if not (work or idle or desktop or excess or freeing or unattributed or strangers or presumed or display):
        return NO_USE
    unsized = not lent_bytes and any(not each.memory_bytes for each in strangers)
    return CardUse(
        foreign_bytes=work + drawn + idle,
        desktop_bytes=drawn + desktop,
        excess_bytes=excess,
        disturbed=work > tolerance or unsized,
        foreign_context=any(not each.graphics for each in (*strangers, *display)),
        freeing=freeing,
        unattributed=unattributed,
        presumed=frozenset(each.pid for each in presumed),
    )


def _covered_bytes(claims: Sequence[tuple[set[int], int]], unused: dict[int | None, int]) -> int:
    """Return how much of some processes' memory fits in the leases of the grants that could own each.

    A later process could belong to every grant that an earlier one could, so the sets of owners are nested.
    """
    covered = 0
    for owners, size in sorted(claims, key=lambda claim: len(claim[0])):
        covered = min(covered + size, _unused_by(owners, unused))
    return covered


def _unused_by(grants: set[int], unused: dict[int | None, int]) -> int:
    return sum(max(0, unused[grant]) for grant in grants) if grants else 0


def _bytes_of(processes: Sequence[GpuProcess]) -> int:
    return sum(each.memory_bytes or 0 for each in processes) if processes else 0
