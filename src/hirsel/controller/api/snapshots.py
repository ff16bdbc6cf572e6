"""These handlers take snapshots in, and give a job's owner its code and the files that it wrote.

Hirsel's own client sends MessagePack or rows of digests, since names need not be text and most chunks need
not be sent. Other programs have `add_tar`, `written` and `content`.
"""

from __future__ import annotations

import asyncio
from typing import TypeVar
from urllib.parse import quote, unquote_to_bytes

import msgspec

from hirsel.controller import trees
from hirsel.controller.api.authorization import check_is_own
from hirsel.controller.controller import Controller
from hirsel.controller.store.snapshots import SnapshotStore
from hirsel.controller.views.jobs import View
from hirsel.model import limits
from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound, Unavailable
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.records import Job
from hirsel.model.snapshots import FileRead, TreeRequest, Unreadable
from hirsel.model.text import quoted, readable
from hirsel.snapshots.archives import read_tar
from hirsel.snapshots.manifest import CHUNK_BYTES, DIGEST_BYTES, digest, parse, split_digests
from hirsel.transport.http_server import BINARY, Call, Document

_Body = TypeVar("_Body")


async def stored(controller: Controller, call: Call) -> View:
    id = call.text("id", 2 * DIGEST_BYTES)
    return {"stored": bool(id) and await controller.snapshots.has(call.caller.name, id)}


async def missing(controller: Controller, call: Call) -> Document:
    if len(call.body) % DIGEST_BYTES or len(call.body) > DIGEST_BYTES * limits.MAX_SNAPSHOT_PATHS:
        raise BadRequest(f"the request must be up to {limits.MAX_SNAPSHOT_PATHS:,} digests")
    digests = split_digests(bytes(call.body))
    lacking = await controller.snapshots.run(_uploader(controller, call), lambda s: s.missing(digests))
    return Document(BINARY, b"".join(lacking))


async def add_chunks(controller: Controller, call: Call) -> View:
    user, chunks, now = _uploader(controller, call), _decoded(call, list[memoryview]), controller.clock.now()
    if len(chunks) > limits.MAX_SNAPSHOT_PATHS or any(len(chunk) > CHUNK_BYTES for chunk in chunks):
        raise BadRequest(f"a chunk may have {CHUNK_BYTES:,} bytes")
    await controller.snapshots.run(user, lambda store: store.add_chunks(chunks, now))
    return {}


async def abandon(controller: Controller, call: Call) -> View:
    await controller.snapshots.run(call.caller.name, lambda store: store.drop_loose_chunks())
    return {}


async def add(controller: Controller, call: Call) -> Document:
    user, manifest, now = _uploader(controller, call), bytes(call.body), controller.clock.now()
    lacking = await controller.snapshots.run(user, lambda store: store.add_snapshot(manifest, now))
    return Document(BINARY, b"".join(lacking))


async def add_tar(controller: Controller, call: Call) -> View:
    user, now = _uploader(controller, call), controller.clock.now()
    if not call.body:
        raise BadRequest(f"the request must be a tar file, sent with Content-Type: {BINARY}")
    entries, chunks = await asyncio.to_thread(read_tar, call.body)
    manifest = msgspec.msgpack.encode(entries)
    parse(manifest)

    def store_all(store: SnapshotStore) -> None:
        store.add_chunks(chunks, now)
        store.add_snapshot(manifest, now)

    await controller.snapshots.run(user, store_all)
    return {"id": digest(manifest).hex()}


async def written(controller: Controller, call: Call) -> View:
    job, nodes = _own_job(controller, call), controller.view.nodes
    holding = trees.nodes_with_trees(controller, job)
    answers = await asyncio.gather(*(trees.ask(controller, job, x, TreeRequest("list")) for x in holding))
    listed, problems = list[View](), list[str]()
    for node, answer in zip(holding, answers, strict=True):
        if answer.problem:
            problems.append(f"node {nodes[node].name} may hold files that it wrote, but {answer.problem}")
        listed += (
            {
                "node": nodes[node].name,
                "path": readable(file.path),
                "kind": file.kind,
                "size_bytes": file.size,
                "modified_at": file.modified_ns / 1e9,
                "fetched": file.fetched,
                "key": quote(f"{node}/{quote(file.path)}"),
            }
            for file in sorted(answer.files, key=lambda file: file.path)
        )
    return {"files": listed, "problems": problems}


async def content(controller: Controller, call: Call) -> Document:
    job, (node, _, path) = _own_job(controller, call), call.text("key", 2**14).partition("/")
    if node not in trees.nodes_with_trees(controller, job):
        raise BadRequest(f"key must be that of one of the files that job {job.id} wrote")
    read = FileRead(unquote_to_bytes(path), call.integer("offset", 0), limits.MAX_SHARD_READ)
    answer = await trees.ask(controller, job, node, TreeRequest("read", [read]))
    if answer.problem:
        raise Unavailable(f"node {controller.view.nodes[node].name} cannot give the file: {answer.problem}")
    if isinstance(data := answer.data[0], Unreadable):
        raise NotFound(f"cannot read {quoted(readable(read.path))}: {data.cause}")
    return Document(BINARY, data)


async def code(controller: Controller, call: Call) -> Document:
    start = call.integer("entry", 0), call.integer("chunk", 0)
    part = await trees.read_part(controller, _own_job(controller, call), start)
    return Document(BINARY, msgspec.msgpack.encode(part))


async def holders(controller: Controller, call: Call) -> View:
    job, nodes = _own_job(controller, call), controller.view.nodes
    return {"nodes": {node: nodes[node].name for node in trees.nodes_with_trees(controller, job)}}


async def files(controller: Controller, call: Call) -> Document:
    job, node = _own_job(controller, call), call.text("node", limits.MAX_NAME_LENGTH)
    request = _decoded(call, TreeRequest)
    if node not in trees.nodes_with_trees(controller, job):
        raise BadRequest(f"node must be the id of a node that job {job.id} was sent to")
    if request.act not in ("list", "read", "note-fetched"):
        raise BadRequest("a job's files are deleted only by pruning it")
    within = all(read.size >= 0 and 0 <= read.offset < 2**62 for read in request.reads)
    if not within or sum(read.size for read in request.reads) > limits.MAX_SHARD_READ:
        raise BadRequest(f"one request reads up to {limits.MAX_SHARD_READ:,} bytes")
    answer = await trees.ask(controller, job, node, request)
    if request.act == "note-fetched":
        controller.snapshots.kept.pop(job.id, None)
    return Document(BINARY, msgspec.msgpack.encode(answer))


def _uploader(controller: Controller, call: Call) -> str:
    if not call.caller.owner and call.caller.name in controller.pool.state.roster.obstacles:
        raise Denied(f"{controller.pool.state.roster.of(call.caller.name).obstacle}, so no job is taken")
    return call.caller.name


def _own_job(controller: Controller, call: Call) -> Job:
    ref = parse_ref(call.target)
    check_is_own(call.caller._replace(admin=False), job := controller.job(ref.job))
    if (command := controller.store.command(job.id)).snapshot is None:
        commit = f"; it was submitted at commit {command.commit}" if command.commit else ""
        raise Conflict(f"job {job.id} has no --snapshot, so it ran and wrote in its own folder{commit}")
    if ref.task is not None:
        raise BadRequest(f"the tasks of an array share their files, so fetch all of job {job.id}")
    return job


def _decoded(call: Call, kind: type[_Body]) -> _Body:
    try:
        return msgspec.msgpack.decode(call.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(f"the request is not what this route takes: {error}") from None
