"""These views list what needs a look in the pool: first the nodes' troubles, and then idle slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.recovery import unknown_ranks
from hirsel.controller.views.slices import slices_by_card
from hirsel.model.dates import format_time
from hirsel.model.text import counted
from hirsel.model.units import format_duration, format_size
from hirsel.scheduling.lifecycle.idle_usage import idle_slices
from hirsel.scheduling.resources.ledger import NodeLedger


class _Idle(NamedTuple):
    """An idle slice, and where it is."""

    node: NodeLedger
    card: int
    slice: View


def alerts_of(controller: Controller, nodes: Sequence[NodeLedger]) -> list[View]:
    """Return all alerts. The idle slices of one job, array or other holder make one alert."""
    by_holder: dict[tuple[str, str], list[_Idle]] = {}
    for node in nodes:
        for idle in _idle_on(controller, node):
            name = (idle.slice["job"] or "").partition(".")[0] or idle.slice["name"]
            by_holder.setdefault((idle.slice["holder"], name), []).append(idle)
    return [*(alert for node in nodes for alert in _troubles(node)), *map(_idle_alert, by_holder.values())]


def _alert(kind: str, node: NodeLedger, card: int | None, text: str, job: str | None = None) -> View:
    return {"kind": kind, "node": node.name, "card": card, "job": job, "text": text}


def _troubles(node: NodeLedger) -> Iterator[View]:
    if node.state == "stopped":
        yield _alert("closed", node, None, "it was stopped; `hirsel up` there starts it")
        return
    if node.keeper is None:
        since = f", and has not since {format_time(node.left_at, zone=True)}" if node.left_at else ""
        yield _alert("lost", node, None, f"it does not answer{since}")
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


def _idle_on(controller: Controller, node: NodeLedger) -> Iterator[_Idle]:
    if idle_slices(controller.view, node):
        slices = slices_by_card(controller.view, node, controller.pods.on(node.id))
        for card in node.record.cards:
            idle = (each for each in slices[card.uuid] if each["idle_seconds"] is not None)
            yield from (_Idle(node, card.index, each) for each in idle)


def _idle_alert(group: list[_Idle]) -> View:
    node, card, first = group[0]
    job, tasks = first["job"], len({each.slice["job"] for each in group})
    who = f"{first['holder']} {first['name']} has".removeprefix("other ")
    if tasks > 1:
        job = job.partition(".")[0]
        who = f"{tasks:,} tasks of job {job} ({first['name']}, {first['user']}) have"
    elif job:
        who = f"job {job} ({first['name']}, {first['user']}) has"
    size = format_size(sum(each.slice["memory_bytes"] for each in group))
    span = format_duration(min(each.slice["idle_seconds"] for each in group))
    text = f"{who} left {size} unused for {'at least ' * (len(group) > 1)}{span}"
    if others := len({each.node.id for each in group}) - 1:
        text += f", here and on {counted(others, 'other node')}"
    one_card = not others and all(each.card == card for each in group)
    return _alert("idle", node, card if one_card else None, text, job)
