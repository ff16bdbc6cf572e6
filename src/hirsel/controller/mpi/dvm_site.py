"""The pool hosts its DVMs on its own nodes. Keepers start the daemons, so MPI jobs outlive the controller."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import logging
import os
import shutil
import time

from hirsel.controller.controller import Controller
from hirsel.dvm.dvm import Dvm
from hirsel.dvm.manager import DvmManager
from hirsel.dvm.pmi import new_secret
from hirsel.dvm.prrte import DvmError
from hirsel.dvm.slots import Layout
from hirsel.home.disks import shortage
from hirsel.home.files import read_json, remove_file, write_json
from hirsel.home.users import make_passable
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.mpi import OF_A_STEP, placeholder
from hirsel.model.records import Task, Wiring
from hirsel.model.steps import Step
from hirsel.scheduling.lifecycle.rank_reports import awaits_wiring
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import layout_of, nodes_of

logger = logging.getLogger(__name__)
_TRIES, _WIRING_TIMEOUT, _LONGEST_PAUSE = 4, 60.0, 4.0
"""Wiring is given up only after both that many tries and that many seconds, as most causes pass."""


def user_sites(controller: Controller) -> str:
    return os.path.join(controller.users_folder, ".dvm")


def _tasks_with_steps_on(controller: Controller, dvm: str) -> list[Task]:
    steps, tickets = controller.steps.all_running(), controller.pool.state.tickets
    return [tickets[x.ticket] for x in steps if x.wiring and x.wiring.dvm == dvm and x.ticket in tickets]


def may_be_in_use(controller: Controller, dvm: str) -> bool:
    """Say whether ranks run on a DVM, or may, since an attempt that the store missed could be on any."""
    state, is_restored = controller.pool.state, bool(controller.continuity.generation)
    if _tasks_with_steps_on(controller, dvm):
        return True
    for task in state.tickets.values():
        if wiring := task.attempt.wiring:
            if wiring.dvm == dvm:
                return True
        elif task.attempt.released and state.jobs[task.job].job.spec.needs.needs_dvm:
            return True
    return any(
        node.unknown_running() or (is_restored and node.keeper is None and not node.record.dead)
        for node in state.members()
    )


class PoolSite:
    """Runs one user's DVMs on the pool's nodes, and wires that user's MPI attempts."""

    slurm = False

    def __init__(self, controller: Controller, user: str | None) -> None:
        self._controller, self.user = controller, user
        self.own_host: str | None = controller.own_node
        settings = controller.settings
        timeout = settings.dvm_patience
        self.plugin = DvmManager(settings.dvm_idle, timeout, max(settings.requeue_after, timeout), self)
        self._folders = (
            os.path.join(user_sites(controller), user) if user else os.path.join(controller.home.host, "dvm")
        )
        self._daemons: dict[str, set[str]] = {}
        """The nodes on which each DVM is known to have a daemon."""
        self._problems: dict[str, str] = {}
        self._needed: set[str] = set()
        self._wiring: dict[int, asyncio.Task[None]] = {}
        self._adopting: asyncio.Task[None] | None = None

    async def hosts(self) -> dict[str, int]:
        nodes = (n for n in self._controller.pool.state.members() if n.keeper and n.record.info.prrte)
        return {node.id: max(1, node.record.info.millicpus // 1000) for node in nodes if not node.leaving}

    def new_folder(self, dvm: str) -> str:
        if self.user:
            make_passable(self._controller.home, self._folders)
        os.makedirs(folder := os.path.join(self._folders, dvm), 0o700)
        return folder

    async def start(self, dvm: Dvm, host: str | None, arguments: list[str]) -> None:
        node = host or self._controller.own_node
        if node not in self._controller.sessions.by_node:
            raise DvmError(f"node {self._name(node)} was lost")
        self._daemons.setdefault(dvm.name, set()).add(node)
        folder = None if host else dvm.folder
        self._controller.order(node, m.StartDaemon(dvm.name, arguments, folder, self.user))

    def problem(self, dvm: Dvm) -> str | None:
        return self._problems.get(dvm.name)

    async def busy_hosts(self, dvm: Dvm) -> list[str] | None:
        tasks = self._tasks_on(dvm.name)
        if not tasks and may_be_in_use(self._controller, dvm.name):
            return []
        if not tasks and dvm.name in self._needed:
            self._needed.discard(dvm.name)
            self._controller.order(self._controller.own_node, m.NeedDaemon(dvm.name, False))
        # A node that is lost is the pool's to judge, and no sign that the DVM hangs.
        nodes, reached = {n for task in tasks for n in nodes_of(task.attempt)}, await self.hosts()
        return sorted(nodes & reached.keys() & dvm.hosts.keys()) if tasks else None

    async def stop(self, dvm: Dvm) -> None:
        sessions = self._controller.sessions.by_node
        for node in self._daemons.get(dvm.name, ()):
            self._controller.order(node, m.StopDaemon(dvm.name))
        for _ in range(500):
            if not self._daemons.get(dvm.name, set()) & sessions.keys():
                break
            await asyncio.sleep(0.01)
        remove_file(self._record(dvm.name))
        self._daemons.pop(dvm.name, None)
        self._problems.pop(dvm.name, None)
        self._needed.discard(dvm.name)

    async def close(self) -> None:
        """End every DVM on which no job runs."""
        for task in self._wiring.values():
            task.cancel()
        await asyncio.gather(*self._wiring.values(), return_exceptions=True)
        await self.plugin.close(
            spare=[name for name in self.plugin.running if may_be_in_use(self._controller, name)]
        )

    def on_joined(self, node: str, daemons: list[str]) -> list[str]:
        """Return those of the node's daemons that are this site's."""
        for name, nodes in self._daemons.items():
            if node in nodes and name not in daemons:
                self.on_daemon_ended(node, m.DaemonEnded(name))
        if node == self._controller.own_node and self._adopting is None:
            self._daemons = {name: {node} for name in daemons if os.path.exists(self._record(name))}
            self._adopting = asyncio.create_task(self._adopt())
        for name in (ours := [name for name in daemons if name in self._daemons]):
            self._daemons[name].add(node)
        return ours

    def on_daemon_ended(self, node: str, news: m.DaemonEnded) -> None:
        if news.dvm in self._daemons:
            self._daemons[news.dvm].discard(node)
            problem = f"its daemon on {self._name(node)} ended. {news.last_words}"
            self._problems.setdefault(news.dvm, problem.rstrip(". "))

    async def _adopt(self) -> None:
        for folder in glob.glob(glob.escape(self._folders) + "/*"):
            name, record = os.path.basename(folder), None
            with contextlib.suppress(HirselError):
                record = read_json(self._record(name))
            if name in self._daemons:
                self._needed.add(name)
                record = record or {"hosts": {}, "shared": False}
                await self.plugin.adopt(name, record["hosts"], folder, record["shared"])
            else:
                shutil.rmtree(folder, ignore_errors=True)
                remove_file(self._record(name))

    def wire(self, ticket: int) -> None:
        self._adopting = self._adopting or asyncio.create_task(self._adopt())
        if ticket not in self._wiring:
            self._wiring[ticket] = asyncio.create_task(self._wire(ticket))

    async def _wire(self, ticket: int) -> None:
        controller, alone, failures = self._controller, False, 0
        try:
            assert self._adopting is not None
            await asyncio.shield(self._adopting)
            began = time.monotonic()
            while task := awaits_wiring(controller.pool.state, ticket):
                # A node that the job does not use may be why the last tries failed.
                alone = alone or controller.job(task.job).spec.own_dvm or failures >= 2
                try:
                    await self._place(task, alone)
                    return
                except HirselError as error:
                    problem, alone = str(error), alone or "did not start" in str(error)
                    logger.warning("job %d could not be wired for MPI: %s", task.job, problem)
                failures += 1
                if shortage(controller.home.host):  # other jobs wait for disk space too
                    began = time.monotonic()
                if failures >= _TRIES and time.monotonic() - began > _WIRING_TIMEOUT:
                    reason = f"its ranks could not be wired for MPI: {problem}"
                    controller.apply(events.Unwirable(ticket, reason))
                    return
                await asyncio.sleep(min(0.2 * failures, _LONGEST_PAUSE))
        finally:
            del self._wiring[ticket]

    async def _place(self, task: Task, alone: bool) -> None:
        attempt, secret = task.attempt, new_secret()
        layout = layout_of(attempt)
        async with self.plugin.private(dict(layout)) if alone else self.plugin.shared(dict(layout)) as dvm:
            self._note_need(dvm, alone)
            await dvm.spawn(placeholder(attempt.ticket, secret), layout)
            self._controller.apply(events.Wired(attempt.ticket, Wiring(dvm.name, secret)))

    async def wire_step(self, step: Step, layout: Layout) -> None:
        """Start a placeholder for each task of a step, and store how the tasks find them."""
        self._adopting = self._adopting or asyncio.create_task(self._adopt())
        await asyncio.shield(self._adopting)
        async with self.plugin.shared(dict(layout)) as dvm:
            self._note_need(dvm, alone=False)
            await dvm.spawn(placeholder(OF_A_STEP, secret := new_secret()), layout)
            step.wiring = Wiring(dvm.name, secret)
            self._controller.steps.save(step)

    def _note_need(self, dvm: Dvm, alone: bool) -> None:
        if dvm.name not in self._needed:
            if not os.path.exists(self._record(dvm.name)):
                write_json(self._record(dvm.name), {"hosts": dvm.hosts, "shared": not alone})
            self._needed.add(dvm.name)
            self._controller.order(self._controller.own_node, m.NeedDaemon(dvm.name, True))

    def _tasks_on(self, dvm: str) -> list[Task]:
        tasks = self._controller.pool.state.tickets.values()
        wired = [task for task in tasks if task.attempt.wiring and task.attempt.wiring.dvm == dvm]
        return wired + _tasks_with_steps_on(self._controller, dvm)

    def _record(self, dvm: str) -> str:
        """Return the path of the DVM's record. It lies beside the DVM's folder, which may be a user's."""
        return os.path.join(self._folders, f".{dvm}.json")

    def _name(self, node: str) -> str:
        return self._controller.pool.state.nodes[node].name
