"""These routes give a step its part of a running job, start its tasks there, and list and signal steps."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from hirsel.controller.api.channels import RankOf, ask, open_named, own_task, running_rank
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.steps import step_views
from hirsel.model import channels as c
from hirsel.model.errors import BadRequest, Conflict, Denied, HirselError, NotFound, Unavailable
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.jobs.request_fields import parse_path, parse_program, parse_terminal, parse_variables
from hirsel.model.jobs.rlimits import parse_limits
from hirsel.model.jobs.signals import parse_signal
from hirsel.model.messages import Go
from hirsel.model.mpi import MPI_IS_OFF, how_to_get_prrte
from hirsel.model.records import DeviceAssignment, Rank, Task
from hirsel.model.steps import Step, StepRequest, channel_name
from hirsel.scheduling.placement.step_layout import lay_out
from hirsel.scheduling.state.orders import addresses_of
from hirsel.transport.http_server import Call

MOST_STEPS = 100_000
"""One attempt may have this many."""
_T = TypeVar("_T")


async def create(controller: Controller, call: Call) -> View:
    """Give a step its number and its parts, or answer with none if it must still wait for other steps."""
    request, token = _converted(call.fields.get("request"), StepRequest), call.text("token", 64)
    store, time_left = controller.steps, call.countdown()
    while True:
        task, attempt, _ = running_rank(controller, call, 0)
        running = store.running(task.job, attempt.ticket)
        if step := next((each for each in running if token and each.token == token), None):
            break
        taken = (part for each in running if not each.overlap for part in each.parts)
        if parts := lay_out(request, [rank.place for rank in attempt.ranks], taken):
            if (number := store.next_number(task.job, attempt.ticket)) >= MOST_STEPS:
                raise Conflict(f"a job may have {MOST_STEPS:,} steps")
            step = Step(
                job=task.job,
                ticket=attempt.ticket,
                number=number,
                name=request.name,
                token=token,
                parts=parts,
                overlap=request.overlap,
                started_at=controller.clock.now(),
            )
            store.save(step)
            break
        if (left := time_left()) <= 0:
            return {"step": None}
        await controller.wait_for_change(task.job, left)
    controller.channel_clients[step.ticket, channel_name(step.number)] = call.stream
    if request.mpi and not step.wiring:
        await _wire(controller, task, step)
    addresses = _addresses(controller, attempt.ranks)
    return {"step": step.number, "parts": msgspec.to_builtins(step.parts), "addresses": addresses}


async def _wire(controller: Controller, task: Task, step: Step) -> None:
    layout = [(task.attempt.ranks[part.rank].place.node, part.tasks) for part in step.parts]
    try:
        if not (controller.allows_mpi and controller.wire_step):
            raise Denied(MPI_IS_OFF)
        for info in (
            controller.pool.state.nodes[node].record.info for node in (controller.own_node, *dict(layout))
        ):
            if not info.prrte:
                raise Conflict(f"node {info.name} has no PRRTE; {how_to_get_prrte(info.installs_prrte)}")
        if len(dict(layout)) < len(layout):
            raise Conflict("an MPI step needs a job with one rank on each node")
        await controller.wire_step(step, layout)
    except HirselError:
        await end_step(controller, task, step)
        raise


def _addresses(controller: Controller, ranks: Sequence[Rank]) -> list[str]:
    """Return the address at which the others reach each of these ranks."""
    infos = {rank.place.node: controller.pool.state.nodes[rank.place.node].record.info for rank in ranks}
    by_node = dict(zip(infos, addresses_of([*infos.values()]), strict=True))
    return [by_node[rank.place.node] for rank in ranks]


async def start(controller: Controller, call: Call) -> View:
    """Start a step's tasks on one of its ranks."""
    rank = running_rank(controller, call, call.integer("rank", 0))
    step = _running_step(controller, rank.task, call)
    tasks = _converted(call.fields.get("tasks"), list[dict[str, Any]])
    if not (part := next((x for x in step.parts if (x.rank, x.tasks) == (rank.number, len(tasks))), None)):
        raise BadRequest(f"step {step.number} does not have {len(tasks)} tasks on rank {rank.number}")
    argv, env = parse_program(call.fields)
    request = c.Execute(
        argv=argv,
        processes=[_process(each, rank.attempt.ranks[rank.number].place.leases) for each in tasks],
        env=env,
        cwd=parse_path(call.fields.get("cwd"), "cwd"),
        umask=call.integer("umask", 0o022, 0, 0o777),
        limits=parse_limits(_converted(call.fields.get("limits", {}), dict[str, Any])),
        step=True,
        truncate=not call.flag("append"),
        threads=max(1, part.cpus // max(part.tasks, len(part.cards))),
        first_mpi_rank=sum(each.tasks for each in step.parts if each.rank < part.rank),
    )
    go = None
    if step.wiring:
        addresses = _addresses(controller, [rank.attempt.ranks[each.rank] for each in step.parts])
        own, counts = addresses[step.parts.index(part)], [each.tasks for each in step.parts]
        go = Go(step.ticket, addresses[0], 0, own, ranks_by_node=counts)
        go.wiring, go.pmi_port = step.wiring, step.pmi_port
    opened, answer = await open_named(controller, call, rank, channel_name(step.number), request, go)
    if answer.pmi_port and not step.pmi_port:
        step.pmi_port = answer.pmi_port
        controller.steps.save(step)
    return opened


async def end(controller: Controller, call: Call) -> View:
    """Record how a step ended, and kill whatever is left of it."""
    task = own_task(controller, call)
    with contextlib.suppress(NotFound):  # the call is repeated
        step = _running_step(controller, task, call)
        step.exit_code = call.integer("exit_code", 0, 0, 255)
        step.signal = call.integer("signal", 0, 0, 64) or None
        await end_step(controller, task, step)
    return {}


async def end_step(controller: Controller, task: Task, step: Step) -> None:
    name = channel_name(step.number)
    with contextlib.suppress(Unavailable):
        await _ask_all(controller, task, step, c.Close())
    step.ended_at = controller.clock.now()
    controller.steps.save(step)
    controller.channel_clients.pop((step.ticket, name), None)
    controller.wake(step.job)


async def steps(controller: Controller, call: Call) -> View:
    task = _task(controller, call)
    return {
        "steps": [step for attempt in task.attempts for step in step_views(controller, task.job, attempt)]
    }


async def signal(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("signal", "step"))
    request, task = c.SendSignal(parse_signal(call.fields.get("signal"))), _task(controller, call)
    if call.fields.get("step") is not None:
        chosen = [_running_step(controller, task, call)]
    else:
        chosen = _running_steps(controller, task)
    answers = await asyncio.gather(*(_ask_all(controller, task, step, request) for step in chosen))
    return {"signalled": sum(answer.signalled for each in answers for answer in each)}


async def _ask_all(controller: Controller, task: Task, step: Step, request: c.Request) -> list[c.Answer]:
    ranks = (RankOf(task, task.attempt, part.rank) for part in step.parts)
    return await asyncio.gather(
        *(ask(controller, rank, channel_name(step.number), request) for rank in ranks)
    )


def _task(controller: Controller, call: Call) -> Task:
    if (task := controller.resolve(ref := parse_ref(call.target))[1]) is None:
        raise BadRequest(f"job {ref} is an array, and each of its tasks has steps of its own")
    return task


def _running_steps(controller: Controller, task: Task) -> list[Step]:
    return controller.steps.running(task.job, task.attempt.ticket) if task.under_way else []


def _running_step(controller: Controller, task: Task, call: Call) -> Step:
    number = call.integer("step", 0)
    for step in _running_steps(controller, task):
        if step.number == number:
            return step
    raise NotFound(f"job {parse_ref(call.target)} has no running step {number}")


def _converted(value: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRequest(f"the step is not valid: {error}") from None


def _process(task: dict[str, Any], slices: tuple[DeviceAssignment, ...]) -> c.Process:
    check_names(task, ("env", "cards", "input", "output", "error", "terminal"))
    cards = _converted(task.get("cards", []), list[int])
    if not all(0 <= card < len(slices) for card in cards):
        raise BadRequest("a task names a card that its rank does not hold")
    input, output, error = (parse_path(task.get(name), name) for name in ("input", "output", "error"))
    own = tuple(slices[card] for card in cards)
    return c.Process(parse_variables(task), own, (input, output, error), parse_terminal(task.get("terminal")))
