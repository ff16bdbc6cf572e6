"""These are the pool's Prometheus metrics. Labels name nodes, cards and offerings, and never a job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hirsel.controller.controller import Controller
from hirsel.controller.views.leases import offering_views
from hirsel.controller.views.nodes import task_totals
from hirsel.controller.views.slices import free_bytes
from hirsel.model.records import State
from hirsel.scheduling.lifecycle.exit_status import OutcomeKind
from hirsel.scheduling.lifecycle.idle_usage import idle_slices
from hirsel.scheduling.resources.card_usage import CardAccount
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.counters import WAIT_BOUNDS
from hirsel.scheduling.state.pool_state import PoolView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Gauges = dict[str, tuple[str, Callable[[CardAccount], float | None]]]
_LEDGER: _Gauges = {
    "healthy": ("1 unless the card has a fault.", lambda a: a.card.healthy),
    "memory_bytes": ("Memory that can be leased.", lambda a: a.card.memory_bytes),
    "leased_bytes": ("Memory under leases.", lambda a: a.leased_bytes),
}
_READINGS: _Gauges = {
    "used_bytes": ("Memory in use by anyone.", lambda a: a.card.used_bytes),
    "foreign_bytes": ("Memory in use outside any lease.", lambda a: a.foreign_bytes),
    "utilization_ratio": (
        "The part of the time that it computes.",
        lambda a: (u := a.card.utilization) and u / 100,
    ),
    "temperature_celsius": ("Its temperature.", lambda a: a.card.temperature_celsius),
    "power_watts": ("The power that it draws.", lambda a: a.card.power_watts),
}


class Snapshot(Collector):
    """The metrics at one moment. They are read on the controller's loop, and written on another thread."""

    def __init__(self, controller: Controller) -> None:
        state = controller.view
        nodes = state.members()
        stored = GaugeMetricFamily(
            "hirsel_store_healthy", "1 while writes succeed.", not controller.store_problem
        )
        self._families = [stored, *_nodes(state, nodes), *_cards(nodes), *_offerings(state), *_jobs(state)]

    def collect(self) -> list[Metric]:
        return self._families

    def text(self) -> bytes:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        return generate_latest(registry)


def _nodes(state: PoolView, nodes: list[NodeLedger]) -> Iterator[Metric]:
    states = GaugeMetricFamily("hirsel_node_state", "1 for the node's state.", labels=("node", "state"))
    idle = GaugeMetricFamily("hirsel_node_idle_slices", "Leased slices that sit idle.", labels=("node",))
    for node in nodes:
        for each in ("up", "draining", "lost", "stopped"):
            states.add_metric((node.name, each), node.state == each)
        idle.add_metric((node.name,), len(idle_slices(state, node)))
    yield from (states, idle)


def _cards(nodes: list[NodeLedger]) -> Iterator[Metric]:
    cards = [(node, a, (node.name, str(a.card.index))) for node in nodes for a in node.accounts()]
    labels = ("node", "card")
    info = GaugeMetricFamily("hirsel_card_info", "Always 1.", labels=(*labels, "uuid", "model", "simulated"))
    free = GaugeMetricFamily("hirsel_card_free_bytes", "Memory that could be given out.", labels=labels)
    for node, account, which in cards:
        card = account.card
        info.add_metric((*which, card.uuid, card.model, str(card.simulated).lower()), 1)
        free.add_metric(which, free_bytes(node, account))
    yield from (info, free)
    for name, (meaning, read) in (_LEDGER | _READINGS).items():
        family = GaugeMetricFamily(f"hirsel_card_{name}", meaning, labels=labels)
        for node, account, which in cards:
            if (node.keeper or name in _LEDGER) and (value := read(account)) is not None:
                family.add_metric(which, value)
        yield family


def _offerings(state: PoolView) -> Iterator[Metric]:
    views = offering_views(state, by_node=False)
    for key, meaning in (("used", "Holders now."), ("max", "Holders now, and those that could be added.")):
        family = GaugeMetricFamily(f"hirsel_offering_{key}", meaning, labels=("offering", "kind"))
        for view in views:
            family.add_metric((view["name"], view["kind"]), view[key])
        yield family


def _jobs(state: PoolView) -> Iterator[Metric]:
    totals, now = state.totals, state.now
    tasks = GaugeMetricFamily("hirsel_tasks", "Unfinished tasks. A plain job is one.", labels=("state",))
    for each, count in task_totals(state).items():
        tasks.add_metric((each,), count)
    jobs = (entry.job for entry in state.jobs.values())
    since = min(
        (j.submitted_at for j in jobs if not (j.started_at or j.held or j.restored or j.waits_for_others)),
        default=now,
    )
    longest = GaugeMetricFamily("hirsel_longest_wait_seconds", "Of the jobs that wait for room.", now - since)
    buckets = list(zip([*map(str, WAIT_BOUNDS), "+Inf"], accumulate(totals.waits), strict=True))
    waits = HistogramMetricFamily("hirsel_wait_seconds", "From submission to start.", buckets, totals.waited)
    ended = CounterMetricFamily("hirsel_jobs_ended", "Jobs that have ended.", labels=("state",))
    for each in get_args(State)[2:]:
        ended.add_metric((each,), totals.jobs[each])
    attempts = CounterMetricFamily("hirsel_attempts_ended", "Attempts that have ended.", labels=("verdict",))
    for each in get_args(OutcomeKind):
        attempts.add_metric((each,), totals.attempts[each])
    saved = CounterMetricFamily("hirsel_checkpoints", "Commits that the pool heard of.", totals.checkpoints)
    yield from (tasks, longest, waits, ended, attempts, saved)
