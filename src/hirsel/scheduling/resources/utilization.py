"""This module says how much of a card's computing is one attempt's own."""

from __future__ import annotations

from hirsel.model.records import Attempt, DeviceAssignment
from hirsel.scheduling.resources.baseline import Baseline, may_be_display
from hirsel.scheduling.resources.card_usage import CardAccount


def utilization_of(account: CardAccount, lease: DeviceAssignment, attempt: Attempt) -> int | None:
    """Return the percent of the card's time that the attempt uses, or `None` where that cannot be told."""
    card = account.card
    if lease.kind != "share" or not card.utilization:
        return card.utilization
    if (own := _by_process(account, attempt)) is not None:
        return own
    others = [each for each in card.processes if each.ticket != attempt.ticket and not may_be_display(each)]
    if all(each.pid in account.use.presumed for each in others) and not account.disturbed:
        neighbours = account.lent or any(grant != attempt.grant for grant, _ in account.granted)
        # Neighbours with no process compute nothing, provided that the driver would show them.
        listed = any(each.ticket == attempt.ticket for each in card.processes) and not others
        if not neighbours or (listed and not account.use.unattributed):
            return card.utilization
    absent = all(each.ticket != attempt.ticket for each in card.processes)
    return 0 if absent and others and attempt.grant not in account.use.unattributed else None


def is_idle(account: CardAccount, baseline: Baseline, lease: DeviceAssignment, attempt: Attempt) -> bool:
    """Say whether the attempt surely computes nothing on its slice. In doubt it is busy."""
    card = account.card
    if not card.healthy:
        return False
    if card.utilization == 0:
        return True
    if attempt.grant in account.use.unattributed:
        return False
    there = [x for x in card.processes if x.instance == lease.uuid] if lease.kind == "mig" else card.processes
    for each in there:
        if each.ticket == attempt.ticket:
            return not each.utilization and _by_process(account, attempt) == 0
    if not there:
        return card.process_list == "complete" if lease.kind == "mig" else card.used_bytes == 0
    # Even a process that only draws may be the job's, if it came during the lease and descends from no rank.
    return not any(
        each.ticket is None
        and (each.user is None or attempt.grant in baseline.arrived_during.get(each.pid, ()))
        for each in there
    )


def _by_process(account: CardAccount, attempt: Attempt) -> int | None:
    own = [each.utilization for each in account.card.processes if each.ticket == attempt.ticket]
    if not own or None in own or account.card.runs_mps:
        return None
    return min(100, sum(filter(None, own)))
