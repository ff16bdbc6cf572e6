"""These handlers delete jobs and their logs, and the default checkpoints of jobs that are gone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from hirsel.controller import retention
from hirsel.controller.controller import Controller
from hirsel.controller.store.commands import resumed_folders
from hirsel.controller.views.jobs import View
from hirsel.home.disk_use import delete_checkpoints, list_folders
from hirsel.model.disk_use import JobFolder
from hirsel.model.errors import BadRequest, Conflict, Unavailable
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.messages import DeleteCheckpoints, Folders, ListFolders
from hirsel.model.revisions import OUTPUT_REVISION
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.transport.http_server import Call

_NODE_TIMEOUT = 300.0


async def prune(controller: Controller, call: Call) -> View:
    checkpoints = call.flag("checkpoints")
    pruning = retention.Pruning(controller, call.flag("unfetched"), asked=True)
    await pruning.old_jobs(call.duration("older_than"), spare_recent=0)
    return _answer(pruning, await _prune_checkpoints(controller, None) if checkpoints else {})


def _answer(pruning: retention.Pruning, of_checkpoints: View) -> View:
    answer: View = {"pruned": pruning.count} | of_checkpoints
    return (
        answer | {"problems": pruning.problems + answer.get("problems", [])} if pruning.problems else answer
    )


async def prune_job(controller: Controller, call: Call) -> View:
    ref, checkpoints = parse_ref(call.target), call.flag("checkpoints")
    controller.flush()
    job = controller.job(ref.job)
    if ref.task is not None:
        raise BadRequest(f"a task is pruned only with its whole job, which is {job.id}")
    if job.ended_at is None:
        raise Conflict(f"job {job.id} has not ended; `hirsel cancel {job.id}` ends it")
    folder = job_folder(job.id, controller.store.command(job.id).tag)
    pruning = retention.Pruning(controller, call.flag("unfetched"), asked=True)
    await pruning.one_job(job)
    return _answer(pruning, await _prune_checkpoints(controller, folder, job.nodes) if checkpoints else {})


async def _prune_checkpoints(controller: Controller, only: str | None, nodes: set[str] | None = None) -> View:
    """Delete the folder of this name, or all whose jobs are gone. One that a job resumes from is kept."""
    store, kept = controller.store, dict[str, int]()

    def unused(folders: list[JobFolder]) -> list[JobFolder]:
        controller.flush()
        resumed, chosen = resumed_folders(store.database), []
        unknown = [each.order for node in controller.view.members() for each in node.unknown_running()]
        running = {order.job for order in unknown if order}
        for folder in folders:
            if folder.job in running or None in unknown:  # the store lacks its job, but that is not gone
                continue
            name = job_folder(folder.job, folder.tag)
            if only not in (None, name) or (store.job(folder.job) and _is_its_own(controller, folder)):
                continue
            if name in resumed:
                kept[name] = resumed[name]
            else:
                chosen.append(folder)
        return chosen

    members = [node for node in controller.view.members() if nodes is None or node.id in nodes]
    answers = [
        await _prune_on(controller, node, unused) for node in members if node.id != controller.own_node
    ]
    if controller.own_node in controller.sessions.by_node:
        answers.append(await _prune_on(controller, controller.view.nodes[controller.own_node], unused))
    else:  # as between the allocations of a Slurm pool
        folders = unused(await asyncio.to_thread(list_folders, controller.home, False))
        answers.append(Folders(0, *await asyncio.to_thread(delete_checkpoints, controller.home, folders)))
    deleted = [folder for answer in answers for folder in answer.folders]
    problems = [problem for answer in answers for problem in answer.problems]
    if only in kept:
        problems.append(f"its checkpoints were kept, because job {kept[only]} resumes from them")
    return {
        "checkpoint_folders": len(deleted),
        "checkpoint_bytes": sum(folder.size for folder in deleted),
        "problems": problems,
    }


def _is_its_own(controller: Controller, folder: JobFolder) -> bool:
    """Say whether the stored job with this folder's id made it. One with no tag is taken to have."""
    return controller.store.command(folder.job).tag in (folder.tag, "")


async def _prune_on(
    controller: Controller, node: NodeLedger, unused: Callable[[list[JobFolder]], list[JobFolder]]
) -> Folders:
    if node.id not in controller.sessions.by_node and controller.shared_logs(node.id):
        return Folders(0)  # its checkpoints are in the controller's own folder
    problem = "it runs an earlier release"
    try:
        if node.record.info.revision >= OUTPUT_REVISION:
            async with asyncio.timeout(_NODE_TIMEOUT):
                found: Folders = await controller.sessions.ask(node.id, ListFolders)
                chosen = unused(found.folders)
                done: Folders = await controller.sessions.ask(node.id, lambda n: DeleteCheckpoints(n, chosen))
            return Folders(0, done.folders, [f"on {node.name}, {x}" for x in found.problems + done.problems])
    except (Unavailable, TimeoutError):
        problem = "it does not answer"
    return Folders(0, problems=[f"the checkpoints on node {node.name} were left, because {problem}"])
