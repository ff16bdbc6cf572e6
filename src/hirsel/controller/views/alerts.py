"""These views list what needs a look in the pool: first the nodes' troubles, and then idle slices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.recovery import no_answer, unknown_ranks
from hirsel.controller.views.slices import lease_slices
from hirsel.model.text import counted
from hirsel.model.units import format_duration, format_size
from hirsel.scheduling.lifecycle.idle_usage import idle_seconds, idle_slices
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView, holder_id

_GRAVEST_FIRST = ("lost", "unhealthy", "unknown", "disk", "closed", "planned")


class _Idle(NamedTuple):
    """An idle slice, and where it is."""

    node: NodeLedger
    card_uuid: str
    memory_bytes: int
    seconds: int


def alerts_of(controller: Controller, nodes: Sequence[NodeLedger], most: int) -> tuple[int, list[View]]:
    """Return how many alerts there are, and the first few. All idle slices of one holder make one alert."""
    state = controller.view
    troubles = sorted(chain(*map(_troubles, nodes)), key=lambda alert: _GRAVEST_FIRST.index(alert["kind"]))
    jobs: defaultdict[int, list[tuple[NodeLedger, JobAllocation]]] = defaultdict(list)
    others: defaultdict[str, list[_Idle]] = defaultdict(list)
    for node in nodes:
        if not (holders := {holder for holder, _ in idle_slices(state, node)}):
            continue
        for grant in node.holdings.values():
            if str(grant.id) in holders:
                jobs[grant.holder.id].append((node, grant))
        for uuid, each in lease_slices(state, node, controller.pods.on(node.id)) if node.loans else ():
            if each["idle_seconds"] is not None:
                who = f"{each['holder']} {each['name']}".removeprefix("other ")
                others[who].append(_Idle(node, uuid, each["memory_bytes"], each["idle_seconds"]))
    alerts = chain(
        troubles,
        (_idle_job(state, grants) for grants in jobs.values()),
        (_idle_alert(f"{who} has", slices) for who, slices in others.items()),
    )
    return len(troubles) + len(jobs) + len(others), list(islice(alerts, most))


def _alert(kind: str, node: NodeLedger, card: int | None, text: str, job: str | None = None) -> View:
    return {"kind": kind, "node": node.name, "card": card, "job": job, "text": text}


def _troubles(node: NodeLedger) -> Iterator[View]:
    if node.state == "stopped":
        yield _alert("closed", node, None, "it was stopped; `hirsel up` there starts it")
        return
    if node.keeper is None:
        yield _alert("lost", node, None, no_answer(node))
        return
    if node.obstacle:
        yield _alert("closed", node, None, f"it {node.obstacle}")
    elif node.record.maintenance:
        yield _alert("planned", node, None, f"it will be drained{node.plan_in_words}")
    if ranks := unknown_ranks(node):
        yield _alert("unknown", node, None, f"it {ranks}")
    for disk in node.short_disks:
        if str(disk) not in (node.obstacle or ""):
            yield _alert("disk", node, None, str(disk))
    for card in node.record.cards:
        if card.problem:
            yield _alert("unhealthy", node, card.index, card.problem)


def _idle_job(state: PoolView, grants: list[tuple[NodeLedger, JobAllocation]]) -> View:
    slices = [
        _Idle(node, device.card_uuid, device.memory_bytes, seconds)
        for node, grant in grants
        for device in grant.devices_on(node.id)
        if (seconds := idle_seconds(state, node, str(grant.id), device)) is not None
    ]
    first, tasks = grants[0][1], len({grant.id for _, grant in grants})
    job = first.holder
    whose = f"({job.spec.name}, {job.user})"
    if tasks > 1:
        return _idle_alert(f"{tasks:,} tasks of job {job.id} {whose} have", slices, str(job.id))
    id = holder_id(state, first)
    return _idle_alert(f"job {id} {whose} has", slices, id)


def _idle_alert(who_has: str, slices: list[_Idle], job: str | None = None) -> View:
    node, uuid, _, _ = slices[0]
    size = format_size(sum(each.memory_bytes for each in slices))
    span = format_duration(min(each.seconds for each in slices))
    text = f"{who_has} left {size} unused for {'at least ' * (len(slices) > 1)}{span}"
    if others := len({each.node.id for each in slices}) - 1:
        text += f", here and on {counted(others, 'other node')}"
    card = node.card(uuid) if not others and all(each.card_uuid == uuid for each in slices) else None
    return _alert("idle", node, card.index if card else None, text, job)
