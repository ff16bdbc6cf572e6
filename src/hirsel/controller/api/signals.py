"""This route sends a signal to the first process of each running rank of a job.

A signal is not stored, so it is sent once or the call fails.
"""

from __future__ import annotations

import asyncio
from functools import partial

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, view_of
from hirsel.model.errors import Conflict, Unavailable
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.signals import parse_signal
from hirsel.model.messages import Signal
from hirsel.model.revisions import SIGNALS_REVISION
from hirsel.transport.http_server import Call


async def signal(controller: Controller, call: Call) -> View:
    ref = parse_ref(call.target)
    number, (job, one) = parse_signal(call.fields.get("signal")), controller.resolve(ref)
    entry = controller.pool.state.jobs.get(job.id)
    targets: dict[str, dict[int, tuple[int, int]]] = {}
    for task in entry.live.values() if entry else ():
        for at, rank in enumerate(task.attempt.ranks) if one is None or one is task else ():
            if rank.pid is not None and rank.exit is None and not (at and job.spec.batch):
                targets.setdefault(rank.place.node, {})[rank.pid] = task.attempt.ticket, at
    for node in (controller.pool.state.nodes[id] for id in targets):
        if node.keeper is None:
            raise Unavailable(f"node {node.name} is {node.state}, so no rank of job {ref} was signalled")
        if node.record.info.revision < SIGNALS_REVISION:
            raise Conflict(
                f"node {node.name} runs an earlier release of Hirsel, which cannot send signals; "
                "upgrade it, which ends no job"
            )
    user = controller.store.command(job.id).user
    answers = await asyncio.gather(
        *(
            controller.sessions.ask(node, partial(Signal, number=number, ranks=ranks, user=user))
            for node, ranks in targets.items()
        )
    )
    if not (count := sum(answer.count for answer in answers)):
        raise Conflict(f"job {ref} has no rank running, so there is nothing to signal")
    return view_of(controller, *controller.resolve(ref)) | {"signalled": count}
