"""These views show nodes, cards and offerings, all from the one ledger."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

import hirsel
from hirsel.controller.controller import Controller
from hirsel.controller.views.disks import disk_findings, disk_views
from hirsel.controller.views.jobs import View, cpus
from hirsel.controller.views.leases import guest_views, offering_views
from hirsel.controller.views.live_usage import jobs_on
from hirsel.controller.views.recovery import no_answer, recovery_findings, unknown_ranks
from hirsel.controller.views.reservations import maintenance_view, next_reservation
from hirsel.controller.views.slices import free_bytes, kept_bytes, kept_for, slices_by_card
from hirsel.model.gpus.cards import NOT_ENFORCED, Finding, GpuProcess, shares_subject
from hirsel.model.mpi import how_to_get_prrte
from hirsel.model.pods import PodUse
from hirsel.model.records import Job, card_of
from hirsel.model.text import quoted
from hirsel.scheduling.resources.card_usage import CardAccount
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView


def pool_status(controller: Controller) -> View:
    state = controller.view
    nodes = sorted(state.members(), key=lambda node: node.name)
    return heading(controller) | {
        "nodes": [node_view(controller, node) for node in nodes],
        "offerings": offering_views(state),
        "default_time": controller.settings.default_time,
        "max_time": controller.settings.max_time,
    }


def task_totals(state: PoolView) -> dict[str, int]:
    running = sum(task.state == "running" for task in state.tickets.values())
    return {
        "queued": sum(entry.job.unfinished for entry in state.jobs.values()) - running,
        "running": running,
    }


def heading(controller: Controller) -> View:
    state = controller.view
    return {
        "controller": {
            "pid": os.getpid(),
            "host": controller.home.hostname,
            "home": controller.home.path,
            "address": controller.address,
            "version": hirsel.__version__,
            "problem": controller.store_problem,
            "clock_ahead": controller.clock.machine_ahead,
        },
        "allocation": controller.allocation and {"job": controller.allocation, "ends_at": state.term.ends_at},
        "paused": state.term.paused,
        "tasks": task_totals(state),
    }


def findings(controller: Controller) -> list[View]:
    return [{"node": node} | msgspec.structs.asdict(finding) for node, finding in _findings(controller)]


def _findings(controller: Controller) -> Iterator[tuple[str | None, Finding]]:
    yield from recovery_findings(controller)
    for node in sorted(controller.view.members(), key=lambda node: node.name):
        yield from ((node.name, finding) for finding in _node_findings(node))
        yield from ((node.name, finding) for finding in disk_findings(controller, node) if node.keeper)
        for pod in controller.pods.on(node.id):
            if pod.overrun:
                advice = "Pods are never stopped for that. Ask its owner to request more, or to use less."
                yield node.name, Finding("warning", f"pod {pod.pod}", pod.overrun, advice)
    for offering in offering_views(controller.view):
        if not offering["nodes"]:
            text = f"no card can give {offering['gives']}"
            yield None, Finding("warning", f"offering {offering['name']}", text)
    for guest in guest_views(controller.view):
        for device in guest["gpus"]:
            if device["problem"] and device["lease"] is None:
                text = f"it has {device['device']}, but {device['problem']}"
                yield guest["node"], Finding("warning", f"guest {quoted(guest['name'])}", text)


def _node_findings(node: NodeLedger) -> Iterator[Finding]:
    if node.keeper is None:
        advice = f"Run `hirsel up` on it. If it is gone for good, `hirsel node remove {node.name}`."
        yield Finding("error", "agent", no_answer(node), advice)
        return
    yield from (*node.findings, *_unenforced(node))
    if node.record.info.prrte:
        yield Finding("ok", "mpi", "PRRTE is installed")
    else:
        advice = f"For MPI jobs, {how_to_get_prrte(node.record.info.installs_prrte)}."
        yield Finding("note", "mpi", "there is no PRRTE, which --mpi needs", advice)
    for external in node.loans.values():
        if external.problem:
            yield Finding("warning", f"lease {external.name}", f"for {external.who}: {external.problem}")


def _unenforced(node: NodeLedger) -> Iterator[Finding]:
    """Yield a warning for each card on which a job cannot be measured, unless the node has given one."""
    told = {finding.subject for finding in node.findings if finding.level == "warning"}
    for account in node.accounts():
        subject, reasons = shares_subject(account.card), list(account.use.unattributed.values())
        if reasons and account.card.undivided and subject not in told:
            advice = "Such a job is not stopped for an overrun, so give it a whole card or cap it yourself."
            yield Finding("warning", subject, f"{NOT_ENFORCED}: {reasons[0]}", advice)


def node_view(controller: Controller, node: NodeLedger) -> View:
    state, info, pods = controller.view, node.record.info, controller.pods.on(node.id)
    slices = slices_by_card(state, node, pods)
    millicpus, memory_bytes = node.held()
    jobs: defaultdict[str, dict[str, None]] = defaultdict(dict)
    leases: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for each in node.allocations():
        holder = each.holder
        by_card, name = (jobs, str(holder.id)) if isinstance(holder, Job) else (leases, holder.name)
        for card in filter(None, (card_of(device, node.record.cards) for device in each.devices_on(node.id))):
            by_card[card.uuid][name] = None
    return {
        "id": node.id,
        "name": node.name,
        "state": node.state,
        "reason": (reason := node.obstacle or unknown_ranks(node)) and f"it {reason}",
        "left_at": node.left_at,
        "maintenance": maintenance_view(node),
        "agent_pid": info.agent_pid if node.keeper else None,
        "version": info.version,
        "address": info.address,
        "labels": info.labels,
        "mpi": info.prrte,
        "overrun": "stop" if info.stops_overruns else "warn",
        "overrun_after": info.overrun_after,
        "mem_overrun": info.mem_overrun if info.revision else None,
        "jobs": jobs_on(state, node),
        "cpus": cpus(info.millicpus),
        "leased_cpus": cpus(millicpus),
        "memory_bytes": info.memory_bytes,
        "leased_memory_bytes": memory_bytes,
        "short_disks": disk_views(node) if node.keeper else [],
        "gpus": [
            _card(state, a, list(jobs[a.card.uuid]), pods, node.keeper is not None)
            | {
                "leases": list(leases[a.card.uuid]),
                "slices": slices[a.card.uuid],
                "free_bytes": free_bytes(node, a),
                "kept_bytes": kept_bytes(state, node, a),
                "kept_for": kept_for(state, node, a.card),
                "reservation": next_reservation(state, node, a.card.uuid),
            }
            for a in node.accounts()
        ],
    }


def _card(
    state: PoolView, account: CardAccount, jobs: list[str], pods: Sequence[PodUse], current: bool
) -> View:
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
        "for_guests": card.for_guests is not None,
        "vgpus": [{"device": vgpu.device, "type": vgpu.type} for vgpu in card.vgpus],
        "simulated": card.simulated,
        "jobs": jobs,
        "pods": [_pod(pod) for pod in pods if pod.card_uuid == card.uuid],
        "processes": [_process(state, process, pods) for process in card.processes if current],
    }


def _pod(pod: PodUse) -> View:
    fields = ("namespace", "name", "container", "resource", "leases", "memory_bytes", "used_bytes")
    return {field: getattr(pod, field) for field in fields} | {"over_share": pod.overrun is not None}


def _process(state: PoolView, process: GpuProcess, pods: Sequence[PodUse]) -> View:
    job = None
    if process.ticket is not None and (task := state.tickets.get(process.ticket)):
        job = str(task.job) if state.jobs[task.job].job.spec.array is None else f"{task.job}.{task.index}"
    return {
        "pid": process.pid,
        "user": process.user,
        "command": process.command,
        "memory_bytes": process.memory_bytes,
        "job": job,
        "pod": next((pod.pod for pod in pods if process.pid in pod.pids), None),
        "rank": process.rank,
    }
