"""This module adds to a `Start` order what the scheduler does not know: the command, lines and keys."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from hirsel.controller.store.damage import DAMAGED_COMMAND
from hirsel.controller.store.records import Store
from hirsel.model.checkpoint_keys import FRESH
from hirsel.model.jobs.grids import Parameters
from hirsel.model.jobs.submission import Submission
from hirsel.model.messages import Start


def complete_start(order: Start, store: Store, new: tuple[int, Submission] | None, with_keys: bool) -> None:
    """Fill in the order from the store, or from `new` if that job has just been stored.

    Tasks need keys only if there are other nodes to ask for checkpoints.
    """
    if new and new[0] == order.job:
        command, env = new[1].command, new[1].command.env
    else:
        command, env = store.command(order.job), store.environment(order.job)
    parameters = command.sweep and Parameters(command.sweep, partial(store.line, order.job), bytes)
    for task in order.tasks:
        if command.each_line:
            task.line = store.line(order.job, task.index)
        if parameters:
            task.parameters = parameters.of(task.index)
        if with_keys:
            is_fresh = task.attempt == 1 and not command.checkpoint_dir
            task.key = FRESH * is_fresh + store.key_of(task.ticket)
    order.takes_results = True
    order.command = replace(
        command,
        # This comes after the reads above, which are what find the damage.
        argv=DAMAGED_COMMAND.argv if order.job in store.unstartable else command.argv,
        env=env,
        notify=(),
        sweep=None,
        # It is spelled out, since a keeper before revision 1 would name it by the id alone.
        checkpoint_dir=command.checkpoints(order.job, None),
    )
