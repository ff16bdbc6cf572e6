"""The pool as clients see it: nodes, cards and offerings, all from the one ledger."""

from __future__ import annotations

import os
from collections import Counter

import msgspec

import hirsel
from hirsel.controller.controller import Controller
from hirsel.controller.views import View, cpus, task_counts
from hirsel.model.cards import GpuProcess
from hirsel.model.mpi import INSTALL_PRRTE
from hirsel.model.spec import WHOLE_CARD_OFFERING
from hirsel.scheduling.ledger import CardAccount, NodeLedger
from hirsel.scheduling.state import PoolState


def pool_status(controller: Controller) -> View:
    state = controller.pool.state
    nodes = sorted(state.members(), key=lambda node: node.name)
    tasks: Counter[str] = Counter()
    for entry in state.jobs.values():
        counts = task_counts(controller, entry.job)
        tasks["queued"] += counts["queued"]
        tasks["running"] += counts["running"]
    return {
        "controller": {
            "pid": os.getpid(),
            "host": controller.home.hostname,
            "home": controller.home.path,
            "address": controller.address,
            "version": hirsel.__version__,
            "problem": controller.store_problem,
        },
        "allocation": controller.allocation and {"job": controller.allocation, "ends_at": state.term.ends_at},
        "paused": state.term.paused,
        "nodes": [_node(state, node) for node in nodes],
        "offerings": _whole_cards(nodes) + _mig_profiles(nodes),
        "tasks": {"queued": tasks["queued"], "running": tasks["running"]},
    }


def findings(controller: Controller) -> list[View]:
    found = []
    for node in sorted(controller.pool.state.members(), key=lambda node: node.name):
        notes = [msgspec.structs.asdict(finding) for finding in node.findings]
        if node.keeper is None:
            advice = f"Run `hirsel up` on it. If it is gone for good, `hirsel node remove {node.name}`."
            notes = [{"level": "error", "subject": "agent", "text": "it does not answer", "advice": advice}]
        elif node.disk_problem:
            advice = "Free some room, or use `hirsel prune`."
            notes.append({"level": "error", "subject": "logs", "text": node.disk_problem, "advice": advice})
        if node.keeper:
            text = "PRRTE is installed" if node.record.info.prrte else "there is no PRRTE, which --mpi needs"
            level, hint = (
                ("ok", None) if node.record.info.prrte else ("note", f"For MPI jobs, {INSTALL_PRRTE}.")
            )
            notes.append({"level": level, "subject": "mpi", "text": text, "advice": hint})
        found += [{"node": node.name} | note for note in notes]
    return found


def _node(state: PoolState, node: NodeLedger) -> View:
    info = node.record.info
    millicpus, memory_bytes = node.held()
    holders: dict[str, dict[str, None]] = {}
    for holding in node.holdings.values():
        for lease in holding.place.leases:
            holders.setdefault(lease.card_uuid, {})[str(holding.job)] = None
    return {
        "id": node.id,
        "name": node.name,
        "state": node.state,
        "reason": node.obstacle and f"it {node.obstacle}",
        "agent_pid": info.agent_pid if node.keeper else None,
        "version": info.version,
        "address": info.address,
        "labels": info.labels,
        "mpi": info.prrte,
        "cpus": cpus(info.millicpus),
        "leased_cpus": cpus(millicpus),
        "memory_bytes": info.memory_bytes,
        "leased_memory_bytes": memory_bytes,
        "gpus": [
            _card(state, a, list(holders.get(a.card.uuid, ())), node.keeper is not None)
            for a in node.accounts()
        ],
    }


def _card(state: PoolState, account: CardAccount, jobs: list[str], current: bool) -> View:
    card = account.card
    readings = {
        "used_bytes": card.used_bytes,
        "utilization": card.utilization,
        "temperature_celsius": card.temperature_celsius,
        "power_watts": card.power_watts,
    }
    return {
        "uuid": card.uuid,
        "index": card.index,
        "model": card.model,
        "pci_address": card.pci_address,
        "memory_bytes": card.memory_bytes,
        "leased_bytes": account.leased_bytes,
        "foreign_bytes": account.foreign_bytes,
        "excess_bytes": account.excess_bytes,
        **(readings if current else dict.fromkeys(readings)),
        "power_limit_watts": card.power_limit_watts,
        "driver_version": card.driver_version,
        "cuda_version": card.cuda_version,
        "healthy": card.healthy,
        "problem": card.problem,
        "mig_mode": card.mig_mode,
        "mig_instances": [msgspec.structs.asdict(instance) for instance in card.instances],
        "simulated": card.simulated,
        "jobs": jobs,
        "processes": [_process(state, process) for process in card.processes if current],
    }


def _process(state: PoolState, process: GpuProcess) -> View:
    job = None
    if process.ticket is not None and (task := state.tickets.get(process.ticket)):
        job = str(task.job) if state.jobs[task.job].job.spec.array is None else f"{task.job}.{task.index}"
    return {
        "pid": process.pid,
        "user": process.user,
        "command": process.command,
        "memory_bytes": process.memory_bytes,
        "job": job,
        "rank": process.rank,
    }


def _whole_cards(nodes: list[NodeLedger]) -> list[View]:
    sizes = {card.memory_bytes for node in nodes for card in node.record.cards if not card.mig_mode}
    if not sizes:
        return []
    leases = [lease for node in nodes for held in node.holdings.values() for lease in held.place.leases]
    used = sum(lease.kind == "whole" for lease in leases)
    free = sum(card.whole for node in nodes if not node.obstacle for card in node.room_now().cards)
    least = min(sizes - {0}, default=0)
    return [
        {
            "name": WHOLE_CARD_OFFERING,
            "kind": "whole",
            "memory_bytes": least,
            "used": used,
            "max": used + free,
        }
    ]


def _mig_profiles(nodes: list[NodeLedger]) -> list[View]:
    offerings: dict[str, View] = {}
    for node in nodes:
        instances = [instance for card in node.record.cards for instance in card.instances]
        if not instances:
            continue
        leased = {lease.uuid for held in node.holdings.values() for lease in held.place.leases}
        free = {room.uuid for room in node.room_now().cards if room.free_bytes and not node.obstacle}
        for instance in instances:
            size = instance.memory_bytes
            blank = {"name": instance.profile, "kind": "mig", "memory_bytes": size, "used": 0, "max": 0}
            offering = offerings.setdefault(instance.profile, blank)
            offering["memory_bytes"] = min(offering["memory_bytes"], size)
            offering["used"] += instance.uuid in leased
            offering["max"] += instance.uuid in leased or instance.uuid in free
    return sorted(offerings.values(), key=lambda offering: offering["memory_bytes"])
