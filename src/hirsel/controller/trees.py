"""This module sends snapshots to nodes, and asks nodes about the trees that they made of them."""

from __future__ import annotations

import asyncio
import os

from hirsel.controller.controller import Controller
from hirsel.controller.sessions import Session
from hirsel.model import messages as m
from hirsel.model.errors import Conflict, HirselError, NotFound, Unavailable
from hirsel.model.jobs.folders import job_folder
from hirsel.model.records import Job
from hirsel.model.snapshots import Part, TreeAnswer, TreeRequest
from hirsel.model.text import counted
from hirsel.snapshots.trees import serve

_NODE_TIMEOUT = 50.0


async def read_part(
    controller: Controller, job: Job, start: tuple[int, int], base: str | None = None
) -> Part:
    if (snapshot := controller.store.command(job.id).snapshot) is None:
        raise Conflict(f"job {job.id} has no snapshot")
    return await controller.snapshots.run(job.user, lambda store: store.part(snapshot.id, start, base))


async def send_part(controller: Controller, node: str, session: Session, want: m.WantSnapshot) -> None:
    """Answer a node, which is sent only the snapshots of jobs that it was given."""
    try:
        if node not in (job := controller.job(want.job)).nodes:
            raise NotFound(f"job {job.id} was never sent to this node")
        answer = m.SnapshotPart(want.call, await read_part(controller, job, want.start, want.base))
    except HirselError as error:
        answer = m.SnapshotPart(want.call, problem=str(error))
    if controller.sessions.by_node.get(node) is session:
        session.send([answer])


def nodes_with_trees(controller: Controller, job: Job) -> list[str]:
    """List the nodes that the job was sent to, and that still belong to the pool."""
    nodes = controller.view.nodes
    return sorted(node for node in job.nodes if node in nodes and not nodes[node].record.removed)


async def ask(controller: Controller, job: Job, node: str, request: TreeRequest) -> TreeAnswer:
    command = controller.store.command(job.id)
    try:
        if node not in controller.sessions.by_node and (logs := controller.shared_logs(node)):
            return await asyncio.to_thread(_serve_here, logs, job.id, command.tag, request)
        async with asyncio.timeout(_NODE_TIMEOUT):
            told: m.TreeTold = await controller.sessions.ask(
                node, lambda call: m.AskTree(call, job.id, command.tag, request, command.user)
            )
    except (Unavailable, TimeoutError):
        return TreeAnswer(problem="it does not answer")
    return told.answer


def _serve_here(logs: str, job: int, tag: str, request: TreeRequest) -> TreeAnswer:
    """Serve the tree of a node whose home is within the controller's, as between Slurm's allocations."""
    return serve(os.path.join(os.path.dirname(logs), "trees"), job_folder(job, tag), request)


async def delete_trees(controller: Controller, job: Job, unfetched_too: bool) -> tuple[list[str], bool]:
    """Have the job's trees deleted. Say where one is left and why, and whether every node answered."""
    nodes, request = (
        nodes_with_trees(controller, job),
        TreeRequest("delete" if unfetched_too else "delete-if-fetched"),
    )
    answers = await asyncio.gather(*(ask(controller, job, node, request) for node in nodes))
    left = []
    for node, answer in zip(nodes, answers, strict=True):
        name = controller.view.nodes[node].name
        if answer.problem:
            left.append(f"node {name} may hold files that it wrote, but {answer.problem}")
        elif answer.unfetched:
            left.append(f"nobody has fetched {counted(answer.unfetched, 'file')} that it wrote on {name}")
    return left, not any(answer.problem for answer in answers)
