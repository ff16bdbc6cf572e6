"""These handlers pass checkpoints from the nodes that hold them to the attempt that needs them.

They also copy those of an attempt on one node to another node.

The caller shows its attempt's key. The folder is the one in the job's record, so no call reaches another.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import posixpath
import time
from collections.abc import Awaitable

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.checkpoint_keys import FRESH
from hirsel.model.errors import BadRequest, Conflict, HirselError, Unavailable
from hirsel.model.limits import MAX_SHARD_READ
from hirsel.model.messages import AskShards, ShardAct, Shards
from hirsel.model.records import Task
from hirsel.model.text import readable
from hirsel.scheduling.lifecycle.retries import latest_saved
from hirsel.scheduling.policy.checkpoint_copies import in_order_for, may_hold_copy
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.orders import nodes_of
from hirsel.transport.http_server import Call, Document

_NODE_TIMEOUT = 30.0
_MAX_LENGTH = 4096
_MAX_READS = 4
"""Reads share each node's link with its heartbeats, which must not queue behind many of them."""


class CheckpointHandlers:
    """With these handlers, a running attempt lists, reads, copies and removes checkpoints on other nodes."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._reading = asyncio.Semaphore(_MAX_READS)

    async def holders(self, call: Call) -> View:
        """List each other node that has checkpoints, or that may have some and does not answer."""
        task, _ = self._admit(call)
        controller, state = self._controller, self._controller.pool.state
        attempts = [attempt for each in controller.lineage(task) for attempt in each.attempts]
        ids = {node for attempt in attempts for node in nodes_of(attempt)}
        if controller.store.command(task.job).checkpoint_dir is not None:
            ids |= {node.id for node in state.members()}
        # Nodes whose home is within the controller's, as in Slurm, have no disk of their own.
        others = [
            state.nodes[node] for node in sorted(ids - {*nodes_of(task.attempt)}) if self._has_own_disk(node)
        ]
        # The pool hears of commits, but not of their folder, so it can vouch only for the job's own.
        needed = {
            node for attempt in attempts if latest_saved(attempt) is not None for node in nodes_of(attempt)
        }
        needed = needed if _path(call, "within") in (b"", b".") else set()
        deadline = time.monotonic() + _NODE_TIMEOUT
        while time.monotonic() < deadline and any(map(_may_return, others)):
            await asyncio.sleep(0.1)  # after a restart of the controller, nodes take a moment to return
        if any(len(nodes_of(each)) == 1 and latest_saved(each) is not None for each in attempts):
            asked = ids | {*nodes_of(task.attempt)}  # any other node may have been given a copy
            others += [
                node
                for node in state.members()
                if node.keeper and node.id not in asked and self._has_own_disk(node.id)
            ]
        listed = await asyncio.gather(*(self._list(call, node) for node in others))
        return {
            "nodes": [
                node | {"needed": node["id"] in needed}
                for node in listed
                if node["files"] or node["runs"] or (node["problem"] and node["id"] in ids)
            ]
        }

    async def _list(self, call: Call, node: NodeLedger) -> View:
        view: View = {"id": node.id, "name": node.name, "files": {}, "runs": [], "problem": None}
        try:
            answer = await self._ask(call, node.id, "list")
        except HirselError as error:
            return view | {"problem": str(error)}
        return view | {"files": answer.files, "runs": answer.runs, "shared": answer.shared}

    async def target(self, call: Call) -> View:
        """Name the next node to copy to, with its listing. A folder on a shared disk needs none."""
        (task, folder), skip = self._admit(call), call.fields.get("skip") or []
        if not isinstance(skip, list):
            raise BadRequest("skip must be a list of nodes' ids")
        nodes = (node for node in self._controller.view.nodes.values() if node.id not in skip)
        if not (able := in_order_for(folder, (node for node in nodes if self._is_target(task, node)))):
            return {"node": None, "away": any(map(_may_return, self._controller.view.nodes.values()))}
        listed = await self._list(call, able[0])
        if listed["runs"]:
            listed["problem"] = "another run is using the folder there"
        return {"node": None if listed.get("shared") else listed, "away": False}

    async def copy(self, call: Call) -> View:
        """Copy part of a file from the attempt's node to another."""
        task, _ = self._admit(call)
        node = self._controller.view.nodes.get(call.text("node", _MAX_LENGTH))
        if node is None or not self._is_target(task, node):
            raise Conflict("the job may not run on that node now, so it takes no copy")
        async with self._reading:
            part = await self._ask(call, nodes_of(task.attempt)[0], "read")
            await self._ask(call, node.id, "write", part.data)
        return {}

    def _is_target(self, task: Task, node: NodeLedger) -> bool:
        own = nodes_of(task.attempt)
        if len(own) > 1 or node.id in own or not all(map(self._has_own_disk, (*own, node.id))):
            return False
        return may_hold_copy(node, self._controller.job(task.job).spec.needs)

    def _has_own_disk(self, node: str) -> bool:
        return not self._controller.shared_logs(node)

    async def read(self, call: Call) -> Document:
        async with self._reading:
            answer = await self._ask(call, call.text("node", _MAX_LENGTH), "read")
        return Document("application/octet-stream", answer.data)

    async def remove(self, call: Call) -> View:
        await self._ask(call, call.text("node", _MAX_LENGTH), "remove")
        return {}

    async def _ask(self, call: Call, node: str, act: ShardAct, data: bytes = b"") -> Shards:
        (task, folder), name = self._admit(call), readable(_path(call, "name"))
        user = self._controller.store.command(task.job).user
        offset, size = call.integer("offset", 0), call.integer("size", 0, 0, MAX_SHARD_READ)
        asking = self._controller.sessions.ask(
            node, lambda n: AskShards(n, folder, act, name, offset, size, user, data, call.flag("last"))
        )
        return await shards_within(_NODE_TIMEOUT, asking)

    def _admit(self, call: Call) -> tuple[Task, bytes]:
        controller, ticket = self._controller, int(call.target)
        task = controller.pool.state.tickets.get(ticket)
        key = call.text("key", _MAX_LENGTH).removeprefix(FRESH).encode()
        if task is None or not hmac.compare_digest(key, controller.store.key_of(ticket).encode()):
            raise Conflict("checkpoints are served only to their own job's running attempt")
        within = _path(call, "within")
        if within.startswith(b"/") or b".." in within.split(b"/"):
            raise BadRequest("within must be a path inside the job's checkpoint folder")
        return task, posixpath.join(folder_of(controller, task), within)


def folder_of(controller: Controller, task: Task) -> bytes:
    """Return the task's checkpoint folder, as its nodes know it."""
    index = None if controller.job(task.job).spec.array is None else task.index
    return controller.store.command(task.job).checkpoints(task.job, index)


async def shards_within(seconds: float, asking: Awaitable[Shards]) -> Shards:
    """Wait for a node's answer about checkpoints, and raise if it is late or names a problem."""
    try:
        answer = await asyncio.wait_for(asking, seconds)
    except TimeoutError:
        raise Unavailable(f"its disk gave no answer within {seconds:g} s") from None
    if answer.problem:
        raise Conflict(answer.problem)
    return answer


def _may_return(node: NodeLedger) -> bool:
    return not (node.keeper or node.record.dead or node.record.removed)


def _path(call: Call, name: str) -> bytes:
    """Read a field as a path, which unlike text keeps the bytes that are not UTF-8."""
    if "\0" not in call.text(name, _MAX_LENGTH):
        with contextlib.suppress(UnicodeEncodeError):
            return os.fsencode(call.fields.get(name) or "")
    raise BadRequest(f"{name} holds a character that no path can")
