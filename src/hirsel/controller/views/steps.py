"""This view shows the steps of an attempt."""

from __future__ import annotations

from signal import SIGKILL

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.records import Attempt
from hirsel.model.steps import Step


def step_views(controller: Controller, job: int, attempt: Attempt) -> list[View]:
    steps = controller.steps.of_attempt(job, attempt.ticket)
    return [_view(controller, attempt, step) for step in steps]


def _view(controller: Controller, attempt: Attempt, step: Step) -> View:
    """Describe a step. If its end was never reported, it was killed with its job."""
    ended_at = min(filter(None, (step.ended_at, attempt.ended_at)), default=None)
    nodes = controller.pool.state.nodes
    return {
        "number": step.number,
        "name": step.name,
        "attempt": attempt.number,
        "nodes": [nodes[attempt.ranks[part.rank].place.node].name for part in step.parts],
        "tasks": sum(part.tasks for part in step.parts),
        "cpus": sum(part.cpus for part in step.parts),
        "gpus": sum(len(part.cards) for part in step.parts),
        "state": "running" if ended_at is None else _outcome(step),
        "started_at": step.started_at,
        "ended_at": ended_at,
        "exit_code": step.exit_code,
        "signal": SIGKILL if ended_at and step.exit_code is None else step.signal,
    }


def _outcome(step: Step) -> str:
    if step.exit_code is None or step.signal is not None:
        return "cancelled"
    return "failed" if step.exit_code else "succeeded"
