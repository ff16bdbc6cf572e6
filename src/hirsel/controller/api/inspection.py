"""These handlers let a job's owner list and read its checkpoints, on whichever nodes hold them."""

from __future__ import annotations

import asyncio
import os

from hirsel.controller.api.checkpoints import folder_of, shards_within
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.errors import BadRequest, HirselError
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.limits import MAX_NAME_LENGTH, MAX_SHARD_READ
from hirsel.model.messages import AskShards, ShardAct, Shards
from hirsel.model.records import Task
from hirsel.scheduling.state.orders import nodes_of
from hirsel.transport.http_server import Call, Document

_NODE_TIMEOUT = 20.0


async def holders(controller: Controller, call: Call) -> View:
    """List each node that has files in the job's folder, or where the job ran and that does not answer."""
    task, nodes = _task(controller, call), controller.view.nodes
    command = controller.store.command(task.job)
    ran_on = {node for each in controller.lineage(task) for one in each.attempts for node in nodes_of(one)}

    async def listing(node: str) -> View:
        view: View = {"id": node, "name": nodes[node].name, "files": {}, "problem": None}
        # A folder that the user named may be on a disk that every node has.
        view["same_path"] = node == controller.own_node or os.path.isabs(command.checkpoint_dir or b"")
        try:
            return view | {"files": (await _ask(controller, task, node, "list")).files}
        except HirselError as error:
            return view | {"problem": str(error) if node in ran_on else None}

    # Nodes whose home is within the controller's, as in Slurm, have no disk of their own.
    asked = {*ran_on, *controller.sessions.by_node}
    asked = {node for node in asked if node == controller.own_node or not controller.shared_logs(node)}
    listed = await asyncio.gather(*map(listing, sorted(asked)))
    return {"nodes": [node for node in listed if node["files"] or node["problem"]]}


async def read(controller: Controller, call: Call) -> Document:
    node, name = call.text("node", MAX_NAME_LENGTH), call.text("name", MAX_NAME_LENGTH)
    offset, size = call.integer("offset", 0), call.integer("size", 0, 0, MAX_SHARD_READ)
    if node not in controller.view.nodes:
        raise BadRequest("node must be the id of a node")
    if "\0" in name or not name.isascii():
        raise BadRequest("name must be that of a checkpoint's file")
    answer = await _ask(controller, _task(controller, call), node, "read", name, offset, size)
    return Document("application/octet-stream", answer.data)


def _task(controller: Controller, call: Call) -> Task:
    job, task = controller.resolve(parse_ref(call.target))
    if task is None:
        example = f"{job.id}.{(job.spec.array or [])[0][0]}"
        raise BadRequest(f"each task of job {job.id} has its own checkpoints; name one, such as {example}")
    return task


async def _ask(
    controller: Controller,
    task: Task,
    node: str,
    act: ShardAct,
    name: str = "",
    offset: int = 0,
    size: int = 0,
) -> Shards:
    folder, user = folder_of(controller, task), controller.store.command(task.job).user
    asking = controller.sessions.ask(node, lambda n: AskShards(n, folder, act, name, offset, size, user))
    return await shards_within(_NODE_TIMEOUT, asking)
