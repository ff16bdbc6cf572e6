"""These routes open channels into a running job, and pass their bytes between a client and a keeper.

A channel's id holds the ticket and the rank that it leads to, so a new controller needs no record of it.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import re
import time
from typing import NamedTuple

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model import channels as c
from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound, Unavailable
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.jobs.request_fields import parse_path, parse_program, parse_terminal
from hirsel.model.jobs.signals import parse_signal
from hirsel.model.limits import MAX_RANKS
from hirsel.model.messages import AskChannel, Go
from hirsel.model.records import Attempt, Task
from hirsel.model.revisions import CHANNELS_REVISION
from hirsel.model.text import counted, printable, quoted
from hirsel.transport.http_server import Call

_PAUSE = 0.1
_OPEN_TIMEOUT = 30.0
"""A rank that is starting, or whose node is away, is waited for this long."""


class RankOf(NamedTuple):
    """This is one rank of one attempt of a task."""

    task: Task
    attempt: Attempt
    number: int

    @property
    def node(self) -> str:
        return self.attempt.ranks[self.number].place.node


def own_task(controller: Controller, call: Call) -> Task:
    """Return the task that a call names. To enter a job is to act as its user, so no administrator may."""
    job, task = controller.resolve(ref := parse_ref(call.target))
    if job.user != call.caller.name:
        raise Denied(f"job {job.id} belongs to {job.user}, and only its owner may reach into it")
    if task is None:
        first = job.spec.array[0][0] if job.spec.array else 0
        raise BadRequest(f"job {ref} is an array; name one of its tasks, as in {ref}.{first}")
    return task


def running_rank(controller: Controller, call: Call, number: int) -> RankOf:
    """Return a rank of the caller's own running task, or say why no channel can be opened to it."""
    task, ref = own_task(controller, call), parse_ref(call.target)
    if not task.under_way:
        raise Conflict(
            f"job {ref} is not running: it {'is' if task.state == 'queued' else 'has ended as'} {task.state}"
        )
    ranks = task.attempt.ranks
    if number >= len(ranks):
        raise BadRequest(f"job {ref} has {counted(len(ranks), 'rank')}, from 0, so there is no rank {number}")
    if ranks[number].vacant:
        raise Conflict(f"job {ref} has a launcher, so the pool runs only its rank 0, and can enter no other")
    node = controller.pool.state.nodes[ranks[number].place.node]
    if node.record.info.revision < CHANNELS_REVISION:
        raise Conflict(
            f"node {node.name} runs an earlier release of Hirsel, which cannot reach into a job; "
            "upgrade it, and jobs that start from then on can be reached"
        )
    return RankOf(task, task.attempt, number)


async def open_channel(
    controller: Controller, call: Call, rank: RankOf, request: c.Execute | c.Connect
) -> View:
    """Open a channel. The call's `token` names it, so that sending the call twice opens one."""
    if not re.fullmatch(r"\w*", token := call.text("token", 64), re.ASCII):
        raise BadRequest("token must be letters and digits")
    return (await open_named(controller, call, rank, "c" + (token or os.urandom(8).hex()), request))[0]


async def open_named(
    controller: Controller, call: Call, rank: RankOf, name: str, request: c.Request, go: Go | None = None
) -> tuple[View, c.Answer]:
    """Open a channel once its rank has started. Return what the client is told, and the keeper's answer."""
    controller.channel_clients[rank.attempt.ticket, name] = call.stream
    deadline, pause = time.monotonic() + _OPEN_TIMEOUT, _PAUSE / 20
    while True:
        answer = c.Answer("the rank has not started", again=True)
        if (rank := _current(controller, rank)).attempt.ranks[rank.number].pid is not None:
            told = await _ask_within(controller, rank, name, request, _OPEN_TIMEOUT, go)
            answer = told or c.Answer("its node does not answer", again=True)
        if not answer.again or time.monotonic() > deadline:
            if answer.again and isinstance(request, c.Execute) and request.step:
                raise Unavailable(answer.refusal)  # `srun` asks again, for as long as its job runs
            _check(answer, call, rank)
            return {"channel": f"{rank.attempt.ticket}-{rank.number}-{name}"}, answer
        await asyncio.sleep(pause := min(2 * pause, _PAUSE))


def _current(controller: Controller, rank: RankOf) -> RankOf:
    """Look a rank up anew, since records are replaced when the controller reloads them."""
    if (task := controller.pool.state.tickets.get(rank.attempt.ticket)) is None:
        raise Conflict(f"job {rank.task.job} is no longer running")
    return RankOf(task, task.attempt, rank.number)


async def execute(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("command", "rank", "env", "cwd", "terminal", "token"))
    argv, env = parse_program(call.fields)
    process = c.Process(terminal=parse_terminal(call.fields.get("terminal")))
    request = c.Execute(
        argv=argv, processes=[process], env=env, cwd=parse_path(call.fields.get("cwd"), "cwd")
    )
    rank = running_rank(controller, call, call.integer("rank", 0, 0, MAX_RANKS))
    return await open_channel(controller, call, rank, request)


async def read(controller: Controller, call: Call) -> View:
    (rank, name), cursor = _channel(controller, call), call.integer("cursor", 0)
    controller.channel_clients[rank.attempt.ticket, name] = call.stream
    answer = (
        await _ask_within(controller, rank, name, c.Read(cursor), max(call.countdown()(), 1.0)) or c.Answer()
    )
    _check(answer, call, rank)
    return {
        "events": [*map(_event_view, answer.events)],
        "cursor": cursor + len(answer.events),
        "done": answer.done,
    }


async def write(controller: Controller, call: Call) -> View:
    (rank, name), offset = _channel(controller, call), call.integer("offset", 0)
    data = call.data()
    if len(data) > c.MOST_BYTES:
        raise BadRequest(f"one write has {len(data):,} bytes; the limit is {c.MOST_BYTES:,}")
    request = c.Write(offset, data, call.flag("last"))
    answer = await _ask_within(controller, rank, name, request, max(call.countdown()(), 1.0))
    return {"offset": answer.offset if answer else offset}


async def control(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("channel", "size", "signal", "passed_on"))
    rank, name = _channel(controller, call)
    if size := parse_terminal(call.fields.get("size")):
        _check(await ask(controller, rank, name, c.Resize(size)), call, rank)
    if "signal" in call.fields:
        request = c.SendSignal(parse_signal(call.fields["signal"]), call.flag("passed_on"))
        _check(await ask(controller, rank, name, request), call, rank)
    return {}


async def close(controller: Controller, call: Call) -> View:
    rank, name = _channel(controller, call)
    await ask(controller, rank, name, c.Close())
    controller.channel_clients.pop((rank.attempt.ticket, name), None)
    return {}


async def ask(
    controller: Controller, rank: RankOf, name: str, request: c.Request, go: Go | None = None
) -> c.Answer:
    """Send a request once. A node of an earlier release is sent none, as it would drop its link."""
    if controller.pool.state.nodes[rank.node].record.info.revision < CHANNELS_REVISION:
        return c.Answer("its node runs an earlier release of Hirsel")
    user = controller.store.command(rank.task.job).user
    told = await controller.sessions.ask(
        rank.node, lambda n: AskChannel(n, rank.attempt.ticket, rank.number, name, request, user, go)
    )
    answer: c.Answer = told.answer
    return answer


async def _ask_within(
    controller: Controller, rank: RankOf, name: str, request: c.Request, seconds: float, go: Go | None = None
) -> c.Answer | None:
    """Repeat a request while its node is away. Return `None` if there is no answer in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await ask(controller, rank, name, request, go)
                except Unavailable:
                    if rank.attempt.ticket not in controller.pool.state.tickets:
                        return c.Answer("its node was lost")
                    await asyncio.sleep(_PAUSE)
    return None


def _channel(controller: Controller, call: Call) -> tuple[RankOf, str]:
    task, id = own_task(controller, call), call.text("channel", 128)
    if match := re.fullmatch(r"([0-9]+)-([0-9]+)-(\w+)", id, re.ASCII):
        for attempt in reversed(task.attempts):
            if attempt.ticket == int(match[1]) and int(match[2]) < len(attempt.ranks):
                return RankOf(task, attempt, int(match[2])), match[3]
    raise NotFound(f"job {parse_ref(call.target)} has no channel {quoted(id)}")


def _check(answer: c.Answer, call: Call, rank: RankOf) -> None:
    if answer.refusal:
        raise Conflict(
            f"cannot reach rank {rank.number} of job {parse_ref(call.target)}: {printable(answer.refusal)}"
        )


def _event_view(event: c.Event) -> View:
    if event.data:
        return {
            "process": event.process,
            "stream": event.stream,
            "data": base64.b64encode(event.data).decode(),
        }
    return {
        "process": event.process,
        "exit_code": event.code,
        "signal": event.signal,
        "problem": event.problem,
    }
