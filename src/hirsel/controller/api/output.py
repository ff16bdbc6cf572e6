"""This handler fetches a job's output in chunks from the nodes that hold it. The controller keeps none.

The client's cursor says where it is, so a reader carries on where it was after any restart. A cursor
goes through a task's attempts in order, and through an array's tasks in order.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hirsel.controller.api.attached import note_reader, release
from hirsel.controller.api.log_chunks import chunk_views
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, attempt_view, view_of
from hirsel.home.logs import read_logs
from hirsel.model.errors import BadRequest, NotFound, Unavailable
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.messages import LogChunk, LogRead, ReadLogs
from hirsel.model.records import Attempt, Job, Task
from hirsel.model.text import counted
from hirsel.transport.http_server import Call

_BUDGET = 2**20
_SLOWEST_POLL = 0.2
_MOST_STEPS = 200
_REJOIN_TIMEOUT = 5.0


class Cursor(Struct):
    """A reader's position in a job's output. The client sends it back with each call."""

    index: int
    attempt: int
    offsets: dict[str, int] = {}
    """The keys are `RANK.STREAM`."""
    seen: int = 0
    """This is a checksum of what the reader was last told of the job."""
    unfinished: set[str] = set()
    """These streams are in the middle of a line."""


async def output(controller: Controller, call: Call) -> View:
    reader = _Reader(controller, call)
    time_left, pause = call.countdown(), 0.01
    while True:
        answer = await reader.read()
        news = repr([answer["job"].get(key) for key in ("state", "reason", "attempt", "warnings")])
        seen, reader.cursor.seen = reader.cursor.seen, zlib.crc32(f"{news}{answer['problems']}".encode())
        has_news = answer["chunks"] or answer["more"] or answer["done"] or seen != reader.cursor.seen
        if has_news or (left := time_left()) <= 0:
            return answer | {"cursor": msgspec.to_builtins(reader.cursor)}
        if reader.is_current():
            pause = min(pause * 1.5, _SLOWEST_POLL) if answer["attempt"] else 1.0
            if await controller.wait_for_change(reader.ref.job, min(pause, left)) and answer["attempt"]:
                pause = 0.004  # as when a key has been pressed, and its echo is about to come


class _Reader:
    """One call's reader, which fetches the output after a cursor and moves the cursor on."""

    def __init__(self, controller: Controller, call: Call) -> None:
        self._controller = controller
        self.ref = parse_ref(call.target)
        self._follow = call.flag("follow")
        self._rank = call.integer("rank", -1)
        self._only = call.integer("attempt", 0, lowest=1)
        self._tail = None if (tail := call.integer("tail", -1)) < 0 else tail
        self._tail_bytes = call.integer("tail_bytes", 0, lowest=1) or None
        self._latest = call.flag("latest") or self._tail is not None
        job, task = controller.resolve(self.ref)
        self._walks = task is None
        self._timestamps = call.flag("timestamps")
        self._attached = call.flag("attached") and job.spec.attached
        if self._attached:
            note_reader(controller, job, call.stream, self._rank)
        if self._rank >= job.spec.needs.widest and not job.spec.needs.each_node:
            raise NotFound(f"job {job.id} has {counted(job.spec.needs.widest, 'rank')}, counted from 0")
        if task and self._only > len(task.attempts):
            raise NotFound(f"job {self.ref} has had {counted(len(task.attempts), 'attempt')}")
        try:
            given = msgspec.convert(call.fields.get("cursor"), Cursor | None)
        except msgspec.ValidationError as error:
            raise BadRequest(f"the cursor is not one that the pool gave: {error}") from None
        numbers = (given.index, given.attempt - 1, *given.offsets.values()) if given else ()
        if not all(0 <= number < 2**62 for number in numbers):
            raise BadRequest("the cursor is not one that the pool gave")
        self.cursor: Cursor = given or self._beginning(
            job, task.index if task else (job.spec.array or [])[0][0]
        )
        self._read_from: Task | None = None

    def _beginning(self, job: Job, index: int) -> Cursor:
        attempts = len(self._controller.task(job, index).attempts) if self._latest else 1
        return Cursor(index, self._only or max(attempts, 1))

    def is_current(self) -> bool:
        """Say whether the task is still as it was before its nodes were asked."""
        return self._controller.task(self._controller.job(self.ref.job), self.cursor.index) == self._read_from

    async def read(self) -> View:
        """Return the next chunks, skipping tasks and attempts that printed nothing and did not fail."""
        for _ in range(_MOST_STEPS):
            answer = await self._step()
            silent = not answer["chunks"] and not answer["problems"] and answer["job"]["state"] != "failed"
            if not (self._walks and answer["more"] and silent):
                break
        if answer["done"]:
            if self._attached and not answer["chunks"] and (self.cursor.offsets or self._walks):
                await release(self._controller, self._controller.job(self.ref.job))
            answer["job"] = view_of(self._controller, *self._controller.resolve(self.ref))
        return answer

    async def _step(self) -> View:
        controller, cursor = self._controller, self.cursor
        controller.flush()
        job = controller.job(self.ref.job)
        # A copy, because only what had ended before the logs were read is known to be read in full.
        task = self._read_from = msgspec.msgpack.decode(
            msgspec.msgpack.encode(controller.task(job, cursor.index)), type=Task
        )
        attempt = task.attempts[cursor.attempt - 1] if cursor.attempt <= len(task.attempts) else None
        answer: View = {
            "id": str(Ref(job.id, None if job.spec.array is None else task.index)),
            "job": view_of(controller, job, task),
            "attempt": attempt and attempt_view(controller, attempt) | _ending(attempt),
            "chunks": [],
            "problems": [],
            "more": False,
            "done": False,
        }
        if attempt:
            await self._fetch(job, task, attempt, answer)
        waits = task.state in ("queued", "running") and not (self._only and attempt and attempt.ended_at)
        if answer["more"]:
            return answer
        another = cursor.attempt < len(task.attempts) or (waits and self._follow)
        if attempt and attempt.ended_at is not None and another and not self._only:
            self.cursor = Cursor(cursor.index, cursor.attempt + 1)
            return answer | {"more": True, "attempt_over": True}
        if waits and self._follow:
            return answer
        if self._walks and (index := self._next_index(job)) is not None:
            self.cursor = self._beginning(job, index)
            return answer | {"more": True, "attempt_over": True}
        return answer | {"done": True, "attempt_over": True}

    def _next_index(self, job: Job) -> int | None:
        after = self.cursor.index
        found = [task.index for task in self._controller.store.tasks(job.id, None, after, 1)]
        if self._follow and (fresh := next(array_indices.each(job.fresh, after), None)) is not None:
            found.append(fresh)
        return min(found, default=None)

    async def _fetch(self, job: Job, task: Task, attempt: Attempt, answer: View) -> None:
        command = self._controller.store.command(job.id)
        by_node = self._reads(attempt, command.error in (None, command.output))
        budget = _BUDGET // max(1, len(by_node))
        index = None if job.spec.array is None else task.index
        user = command.user

        async def ask(node: str, reads: list[LogRead]) -> list[LogChunk]:
            tag = "" if any(attempt.ranks[read.rank].untagged for read in reads) else command.tag
            order = ReadLogs(0, job.id, index, attempt.number, reads, budget, user, tag, self._attached)
            away = node not in self._controller.sessions.by_node
            if away and not user and (logs := self._controller.shared_logs(node)):
                return await asyncio.to_thread(read_logs, logs, order)
            await self._let_rejoin(node)
            try:
                reply = await self._controller.sessions.ask(node, lambda call: replace(order, call=call))
            except Unavailable:
                holder = self._controller.pool.state.nodes[node]
                problem = f"the logs on node {holder.name} cannot be read while it is {holder.state}"
                if holder.record.removed:
                    problem = f"node {holder.name} was removed from the pool; its logs are in its own home"
                return [LogChunk(-1, problem=problem)] * len(reads)
            return list(reply.chunks)

        replies = await asyncio.gather(*(ask(node, reads) for node, reads in by_node.items()))
        found = []
        for reads, chunks in zip(by_node.values(), replies, strict=True):
            for read, chunk in zip(reads, chunks, strict=True):
                if chunk.problem:
                    answer["problems"] += [chunk.problem] * (chunk.problem not in answer["problems"])
                    continue
                self.cursor.offsets[f"{read.rank}.{read.stream}"] = chunk.offset + len(chunk.data)
                answer["more"] |= chunk.more or len(chunk.data) >= budget // len(reads)
                found.append((read, chunk))
        answer["chunks"] = chunk_views(found, self.cursor.unfinished, self._timestamps)
        if not answer["more"]:
            ends = list(self._unwritten(attempt))
            answer["chunks"] += chunk_views(ends, self.cursor.unfinished, self._timestamps)

    def _unwritten(self, attempt: Attempt) -> Iterator[tuple[LogRead, LogChunk]]:
        """Yield the last output that ranks' exits brought, because their disks were full."""
        for number, rank in enumerate(attempt.ranks):
            if (exit := rank.exit) and exit.unwritten and exit.log_sizes and self._rank in (-1, number):
                for stream, (data, end) in enumerate(zip(exit.unwritten, exit.log_sizes, strict=True)):
                    if data and self.cursor.offsets.get(key := f"{number}.{stream}", 0) == end:
                        self.cursor.offsets[key] = end + len(data)
                        yield (
                            LogRead(number, stream, end),
                            LogChunk(end, data, pieces=[(0, exit.at, len(data))]),
                        )

    async def _let_rejoin(self, node_id: str) -> None:
        """Wait briefly for a node. After a restart of either side, a reader is often back before it is."""
        for _ in range(int(_REJOIN_TIMEOUT / _SLOWEST_POLL)):
            node = self._controller.pool.state.nodes[node_id]
            if node.keeper or node.record.dead or node.record.removed or node.lost_for >= _REJOIN_TIMEOUT:
                return
            await asyncio.sleep(_SLOWEST_POLL)

    def _reads(self, attempt: Attempt, one_file: bool) -> dict[str, list[LogRead]]:
        by_node: dict[str, list[LogRead]] = {}
        for number, rank in enumerate(attempt.ranks):
            if rank.pid is None or self._rank not in (-1, number):
                continue
            merged = one_file and rank.logs[0] and not rank.logs[1]
            for stream, log in enumerate(rank.logs[:1] if merged else rank.logs):
                known = self.cursor.offsets.get(f"{number}.{stream}")
                offset = (log.start if log else 0) if known is None else known
                end = rank.exit.log_sizes[stream] if rank.exit and rank.exit.log_sizes else None
                if end is None or offset < end:
                    tail = self._tail if known is None else None
                    read = LogRead(
                        number, stream, offset, end, log.path if log else None, tail, self._tail_bytes
                    )
                    by_node.setdefault(rank.place.node, []).append(read)
        return by_node


def _ending(attempt: Attempt) -> View:
    return {"attempt": attempt.number, "ended_at": attempt.ended_at, "reason": attempt.reason}
