"""This module holds the controller's part in a Slurm allocation."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from hirsel.controller.controller import Controller
from hirsel.scheduling.state import events
from hirsel.slurm.allocation import Allocation, SlurmError
from hirsel.slurm.allotments import allotments
from hirsel.slurm.job_details import read_job_details
from hirsel.slurm.step import STOP, Step, recorded_steps
from hirsel.slurm.step_plan import plan_steps

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 120.0
_LEAVE_SECONDS = 30.0
_ASK_EVERY = 120.0
"""The time limit is read again this often. It can change, but a site's slurmctld must not be pestered."""


class SlurmAllocation:
    """The manager of one allocation. It starts and stops the agents' steps, and tracks the time limit."""

    def __init__(self, allocation: Allocation, controller: Controller) -> None:
        self.allocation, self._controller = allocation, controller
        self._steps = recorded_steps(allocation, controller.home.host)
        self.resumed = self._running()
        """This is true if the agents of an earlier controller are still running."""
        self._leaving = False
        controller.allocation = allocation.job
        controller.apply(events.Paused("the allocation's nodes are starting"))
        if not self.resumed:
            controller.apply_and_commit(events.AllocationEnded())

    async def start_agents(self, invite: Callable[[], str], flags: dict[str, Any]) -> None:
        """Start the agents unless they are running, and return once their nodes have joined."""
        controller = self._controller
        details = await asyncio.to_thread(read_job_details, self.allocation.job)
        nodes = await asyncio.to_thread(allotments, self.allocation, details, os.environ)
        if not self.resumed:
            command = [sys.executable, "-P", "-m", "hirsel.daemon.slurm.agent_task", controller.home.path]
            orders = {"invitation": invite(), "flags": flags, "allotments": nodes}
            self._steps = []
            for number, plan in enumerate(plan_steps(list(nodes), details)):
                self._steps.append(step := Step(self.allocation, controller.home.host, number))
                await asyncio.to_thread(step.start, plan, command, orders)
        await self._update_deadline()
        deadline = time.monotonic() + (10 if self.resumed else _JOIN_SECONDS)
        while missing := nodes.keys() - {
            node.name for node in controller.pool.state.members() if node.keeper
        }:
            if not any(step.may_hold(missing) for step in self._steps) or time.monotonic() > deadline:
                problem = f"no agent joined from {', '.join(sorted(missing))}\n{self._last_words()}".strip()
                if len(missing) == len(nodes) and not self.resumed:
                    await self.stop_agents()
                    raise SlurmError(problem)
                logger.warning("%s", problem)
                break
            await asyncio.sleep(0.02)
        controller.apply(events.Paused(None))

    async def wait_for_end(self) -> None:
        """Return when the agents' steps have ended, as they do with the allocation."""
        asked_at = time.monotonic()
        while self._running() or self._leaving:
            await asyncio.sleep(0.5)
            if time.monotonic() - asked_at > _ASK_EVERY:
                asked_at = time.monotonic()
                with contextlib.suppress(SlurmError):
                    await self._update_deadline()
        logger.warning("stopping, because the agents' step has ended. %s", self._last_words())

    async def stop_agents(self) -> None:
        self._leaving = True
        for step in self._steps:
            await asyncio.to_thread(step.tell, STOP)
        began = time.monotonic()
        while self._running() and time.monotonic() - began < 2 * _LEAVE_SECONDS:
            if time.monotonic() - began > _LEAVE_SECONDS:
                for step in self._steps:
                    step.kill()
            await asyncio.sleep(0.02)
        for step in self._steps:
            step.forget()

    def _running(self) -> bool:
        return any(step.running for step in self._steps)

    def _last_words(self) -> str:
        return "\n".join(filter(None, (step.last_words() for step in self._steps)))

    async def _update_deadline(self) -> None:
        now, known = self._controller.clock.now(), self._controller.pool.state.term.ends_at
        left = await asyncio.to_thread(self.allocation.seconds_left)
        ends_at = None if left is None else now + left
        if ends_at is None or known is None or abs(ends_at - known) > 5:
            self._controller.apply(events.DeadlineSet(ends_at))
