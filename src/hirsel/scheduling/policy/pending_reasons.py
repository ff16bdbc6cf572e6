"""These functions say in plain words which capacity a waiting job lacks."""

from __future__ import annotations

from collections.abc import Sequence

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import NodeInfo
from hirsel.model.text import first_of
from hirsel.model.units import format_apart, format_cpus, format_size
from hirsel.scheduling.placement.fit import only_gpu, place, without_gpu
from hirsel.scheduling.policy.admission import (
    gang_in_words,
    lack_of_prrte,
    lack_of_runtime,
    most_ranks,
    refuse_the_impossible,
)
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.capacity import Capacity, allows, most_of_one_vendor
from hirsel.scheduling.resources.card_usage import CardAccount
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState


def why_no_capacity(state: PoolState, needs: ResourceRequest, ahead: Sequence[JobAllocation]) -> str:
    nodes = state.candidates(needs)
    allowed = [node for node in state.members() if is_wanted(node, needs)]
    if needs.each_node:
        allowed = [node for node in allowed if node.in_service] or allowed
    if lack := lack_of_prrte(needs, allowed) or lack_of_runtime(needs, allowed):
        return lack
    away = [
        f"node {node.name} {node.obstacle}"
        for node in allowed
        if node.obstacle and (needs.gpu_optional or needs.each_node or node.total().ranks_that_fit(needs))
    ]
    if avoided := [node.name for node in allowed if node.id in needs.avoid]:
        away.insert(0, f"for now it avoids {first_of(avoided, 5)}, where it failed")
    if not nodes:
        return _listed(away) or "no node of the pool can hold it"
    try:
        refuse_the_impossible(state, needs)
    except BadRequest as refusal:  # it was submitted when the pool had other nodes
        return str(refusal).partition("\n")[0]
    capacities = [node.free() for node in nodes]
    if place(needs, capacities) is not None:
        jobs = dict.fromkeys(each.job for each in ahead if any(node.id in each.by_node for node in nodes))
        if not jobs:
            return "it is about to start"
        return f"the free room is kept for job {' and job '.join(map(str, list(jobs)[:5]))}, ahead of it"
    if needs.gpu_optional:
        needs = without_gpu(needs)
    if needs.each_node:
        short = [capacity for capacity in capacities if not capacity.ranks_that_fit(needs)]
        shortage = f"on {short[0].info.name}, {_shortage(needs, short[:1])}"
    elif needs.ranks > 1:
        shortage = f"needs {gang_in_words(needs)}; there is room for {most_ranks(needs, capacities)}"
    else:
        shortage = _shortage(needs, capacities)
    return "; ".join(filter(None, [shortage, _listed(card_troubles(needs, nodes)), _listed(away)]))


def _shortage(needs: ResourceRequest, capacities: Sequence[Capacity]) -> str:
    if gpu := needs.gpu:
        with_cards = [capacity for capacity in capacities if capacity.ranks_that_fit(only_gpu(needs))]
        if not with_cards and gpu.whole:
            most = max(
                most_of_one_vendor([card for card in capacity.matching(needs) if card.whole])
                for capacity in capacities
            )
            left = f"the most free on one node is {most}" if most else "none is free"
            return f"needs {gpu.describe()}; {left}"
        if not with_cards and (gpu.only_mig or gpu.cards > 1):
            return f"needs {gpu.describe()}; none is free"
        if not with_cards:
            cards = (card for capacity in capacities for card in capacity.kinds() if allows(needs, card.card))
            most = max((c.free_bytes for c in cards if gpu.memory_bytes or not c.instance), default=0)
            free = format_apart(gpu.memory_bytes, max(most, 0))[1] if gpu.memory_bytes else None
            return f"needs {gpu.describe()}; the most free is {free or format_size(max(most, 0))}"
        capacities = with_cards
    with_cpus = [capacity for capacity in capacities if capacity.millicpus >= needs.millicpus]
    if not with_cpus:
        most = max(0, *(capacity.millicpus for capacity in capacities))
        return f"needs {format_cpus(needs.millicpus)}; the most free is {format_cpus(most)}"
    most = max(0, *(_ram_beside_gpu(needs, capacity) for capacity in with_cpus))
    asked, free_ram = format_apart(needs.memory_bytes, most)
    return f"needs {asked} of RAM; the most free is {free_ram}"


def _ram_beside_gpu(needs: ResourceRequest, capacity: Capacity) -> int:
    """Return the RAM that a rank could have, once its share of an integrated card is taken out of that."""
    gpu, most = needs.gpu, capacity.memory_bytes
    for card in capacity.cards:
        if gpu and not gpu.whole and card.card.integrated:
            most = min(most, card.free_bytes - card.lease(gpu).memory_bytes)
    return most


def card_troubles(needs: ResourceRequest, nodes: list[NodeLedger]) -> list[str]:
    """Describe what keeps jobs off each card that this request could otherwise use."""
    if (gpu := needs.gpu) is None:
        return []
    cards = ((node, account) for node in nodes for account in node.accounts() if allows(needs, account.card))
    suitable = ((node, account) for node, account in cards if gpu.for_guests == bool(account.card.for_guests))
    return [trouble for node, account in suitable if (trouble := _trouble_with(account, node.record.info))]


def _trouble_with(account: CardAccount, info: NodeInfo) -> str | None:
    card, use, where = account.card, account.use, f"card {account.card.index} on {info.name}"
    if card.problem:
        return f"{where} is unhealthy"
    if card.cut_problem:
        return f"{where} cannot be {'given' if card.for_guests == 'whole' else 'cut'}: {card.cut_problem}"
    if card.promised_bytes:
        return f"{format_size(card.promised_bytes)} of {where} is leased by another pool there"
    if account.lent and not card.for_guests:
        return f"{format_size(account.lent_bytes)} of {where} is lent, as `hirsel leases` shows"
    if not card.undivided:
        return None
    if card.exclusive and (account.granted or use.foreign_context):
        return f"{where} is in exclusive-process compute mode, and is in use"
    if use.disturbed:
        users = sorted({p.user for p in card.processes if p.user and p.ticket is None})
        by = f" by {', '.join(users)}" if users else ""
        part = f"{format_size(use.foreign_bytes)} of " if use.foreign_bytes else ""
        return f"{part}{where} is used outside the pool{by}"
    if use.freeing:
        return f"the driver has yet to free an ended process's memory on {where}"
    if account.ram_bytes:
        held = format_size(account.ram_bytes)
        return f"{where} shares the system's memory, of which jobs hold {held} as RAM"
    if use.foreign_bytes > info.foreign_tolerance:
        return f"{format_size(use.foreign_bytes)} of {where} is taken by a desktop or the driver"
    return None


def _listed(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f", and {len(items) - 3} more" if len(items) > 3 else "")
