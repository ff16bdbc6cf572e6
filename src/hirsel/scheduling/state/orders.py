"""Orders are made from the records, so one that is sent again after a broken link is the same order."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from hirsel.model.messages import Go, Recall, Start, Stop, TaskOrder
from hirsel.model.records import Attempt, Job, NodeInfo, Placement, StopRequest, Task
from hirsel.scheduling.state.notices import note_trouble
from hirsel.scheduling.state.pool_state import OpenJob, PoolState

LOOPBACK = "127.0.0.1"


def nodes_of(attempt: Attempt) -> list[str]:
    return list(dict.fromkeys(rank.place.node for rank in attempt.ranks))


def layout_of(attempt: Attempt) -> list[tuple[str, int]]:
    """Return the attempt's nodes in rank order, each with its number of ranks."""
    return [(node, len(list(run))) for node, run in groupby(rank.place.node for rank in attempt.ranks)]


def order_start(state: PoolState, job: Job, tasks: Sequence[Task], only: str | None = None) -> None:
    """Start tasks that share one grant."""
    first, spec = tasks[0].attempt, job.spec
    nodes = nodes_of(first)
    hosts = [_host(state, rank.place) for rank in first.ranks] if spec.launcher else None
    held = (rank.place for rank in first.ranks if spec.batch)
    node_cpus = {state.nodes[place.node].name: max(1, place.millicpus // 1000) for place in held}
    for node_rank, node in enumerate(nodes[:1] if spec.launcher else nodes):
        if only in (None, node):
            start = Start(
                job=job.id,
                name=spec.name,
                grant=first.grant,
                tasks=[TaskOrder(task.attempt.ticket, task.index, task.attempt.number) for task in tasks],
                places={at: rank.place for at, rank in enumerate(first.ranks) if rank.place.node == node},
                world_size=1 if spec.launcher else len(first.ranks),
                node_rank=node_rank,
                node_count=len(nodes),
                array=spec.array is not None,
                ahead=first.ahead,
                time_limit=spec.time_limit,
                grace=spec.grace,
                requeue=spec.requeue,
                auto_share=spec.auto is not None,
                stdin=spec.stdin and first.number == 1,
                mpi=spec.needs.mpi,
                elastic=spec.needs.most_ranks is not None and not spec.launcher,
                stall_after=spec.stall_after,
                signal=spec.signal,
                port=spec.port,
                hosts=hosts,
                node_cpus=node_cpus,
                attached=spec.attached,
                image_digest=job.image_digest,
            )
            state.order(node, start)


def _host(state: PoolState, place: Placement) -> tuple[str, list[str]]:
    info = state.nodes[place.node].record.info
    return info.hostname or info.name, [lease.uuid for lease in place.leases]


def release(state: PoolState, task: Task) -> None:
    task.attempt.released = True
    state.save_task(task)
    order_go(state, task.attempt)


def addresses_of(infos: Sequence[NodeInfo]) -> list[str]:
    """Return the addresses at which these nodes reach one another."""
    # The controller's own node is reached at the address by which the others reach the controller.
    here = next((info.controller_address for info in infos if info.controller_address), LOOPBACK)
    return [info.address or here for info in infos] if len(infos) > 1 else [LOOPBACK]


def order_go(state: PoolState, attempt: Attempt, only: str | None = None) -> None:
    infos = [state.nodes[node].record.info for node in nodes_of(attempt)]
    addresses = addresses_of(infos)
    port = attempt.ranks[0].port
    assert port is not None
    for info, address in zip(infos, addresses, strict=True):
        if only in (None, info.id):
            go = Go(attempt.ticket, addresses[0], port, address)
            if attempt.wiring:
                go.wiring, go.pmi_port = attempt.wiring, attempt.ranks[0].pmi_port
                go.ranks_by_node = [count for _, count in layout_of(attempt)]
            state.order(info.id, go)


def order_stop(state: PoolState, task: Task, halt: StopRequest) -> None:
    """Stop every rank. The first cause stands; a later one can only shorten the grace time."""
    attempt = task.attempt
    if attempt.halt is not None:
        if halt.grace >= attempt.halt.grace:
            return
        halt = replace(attempt.halt, grace=halt.grace)
    elif halt.planned and attempt.started_at is not None:
        note_trouble(state, task, "preempt", halt.reason)
    attempt.halt = halt
    state.ledger.forget_ends(state.jobs[task.job].grants[attempt.grant])
    state.save_task(task)
    for node in dict.fromkeys(rank.place.node for rank in attempt.ranks if rank.exit is None):
        state.order(node, Stop(attempt.ticket, halt))


def recall(state: PoolState, entry: OpenJob) -> None:
    """Ask the keepers to give back the job's prefilled tasks."""
    ahead = (task.attempt for task in entry.live.values() if task.attempt.phase == "prefilled")
    for node in dict.fromkeys(attempt.ranks[0].place.node for attempt in ahead):
        state.order(node, Recall(entry.job.id))
