"""The controller's machine: a Dask scheduler and a worker in one process, and the API in front."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hirsel.controller.api.accounts import TeamRoutes
from hirsel.controller.api.authorization import guarded
from hirsel.controller.api.checkpoints import ShardRoutes
from hirsel.controller.api.enrolment import MemberRoutes
from hirsel.controller.api.stdin import StdinRoutes
from hirsel.controller.api.table import common_routes
from hirsel.controller.authentication import Callers
from hirsel.controller.controller import Controller
from hirsel.controller.listeners.agents import ControllerPlugin
from hirsel.controller.mpi.per_user import Sites
from hirsel.controller.retention import keep_tidy
from hirsel.controller.shutdown import wind_down
from hirsel.controller.store.database import Database
from hirsel.controller.store.members import Roster
from hirsel.controller.store.records import Store
from hirsel.controller.store.tokens import Tokens
from hirsel.controller.views.jobs import View
from hirsel.daemon.controller_lock import Claim
from hirsel.daemon.local_node import Machine
from hirsel.daemon.shared_socket import open_shared_socket
from hirsel.daemon.slurm.allocation import Tenancy
from hirsel.home.background_tasks import Chores
from hirsel.home.layout import API_SOCKET
from hirsel.model.addresses import format_address
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.node.agent import Agent
from hirsel.node.dask_plugin import AgentPlugin
from hirsel.scheduling.state import events
from hirsel.transport.dask_servers import make_scheduler, make_worker
from hirsel.transport.http_server import Call, Route, admitting, http_server

if TYPE_CHECKING:
    from hirsel.controller.listeners.tls import Door

_AGENTS_INVITED_FOR = 900.0


class Head:
    def __init__(self, machine: Machine, claim: Claim, listened: str | None) -> None:
        self._machine, self._claim = machine, claim
        self._database = Database(machine.home.store)
        self._roster = Roster(self._database)
        settings, shared = machine.settings.pool, os.path.exists(machine.home.shared_mark)
        self._controller = Controller(machine.home, settings, Store(self._database), machine.node, shared)
        self._callers = Callers(Tokens(self._database), settings.admins, shared)
        self._tenancy = Tenancy(claim.allocation, self._controller) if claim.allocation else None
        self._door = self._make_door(listened)
        self._listen = format_address(self._door.host, self._door.port) if self._door else None
        self._addresses = self._door.addresses() if self._door else []
        self._controller.address = next(iter(self._addresses), None)
        self._down = False
        self._chores = Chores()

    def _make_door(self, listened: str | None) -> Door | None:
        listen = self._machine.settings.pool.listen
        # Nodes that have joined must find the controller where they left it.
        awaited = self._tenancy.resumed if self._tenancy else self._roster.has_members()
        if listened and (listen is None or listen.endswith(":0")) and awaited:
            listen = listened
        elif self._tenancy:
            listen = listen or "0.0.0.0:0"
        if listen is None:
            return None
        from hirsel.controller.listeners.tls import Door
        from hirsel.trust.authority import Authority

        return Door(Authority(self._machine.home), self._roster, self._callers, listen)

    async def serve(self) -> None:
        machine, controller = self._machine, self._controller
        machine.save_options(machine.flags, self._listen)
        self._claim.record("running", self._addresses)
        try:
            await self._run()
        finally:
            controller.note(events.Tallied())
            controller.catch_up()
            controller.sessions.drop_all()
            self._database.close()
        with contextlib.suppress(HirselError):  # the disk may be full, or the home gone
            self._claim.record("down" if self._down else "stopped", self._addresses)
            if self._down:
                machine.save_options({}, self._listen)

    async def _run(self) -> None:
        machine, controller = self._machine, self._controller
        sites = self._sites = Sites(controller)
        plugin = ControllerPlugin(controller, sites)
        scheduler = make_scheduler(plugin, sites.own.plugin)
        await scheduler
        sites.start(scheduler)
        info, tenancy = machine.info(), self._tenancy
        if tenancy:  # it only holds `prte`; a node of the allocation gets an agent of its own, this one too
            info = replace(info, name=f"controller@{info.name}", bystander=True)
        agent = Agent(machine.home, info, machine.steward, machine.keeper)
        agent_plugin = AgentPlugin(agent)
        worker = await make_worker(scheduler.address, agent_plugin)
        assert agent_plugin.work is not None
        members, stdin = MemberRoutes(controller, self._roster, self._door), StdinRoutes(controller)
        api = http_server(self._routes(stdin, members), identify=self._callers.identify)
        sockets = contextlib.ExitStack()

        async def open_up() -> None:
            while not agent.joined.is_set():
                if controller.store_problem:
                    raise StoreFailed(controller.store_problem)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(agent.joined.wait(), 0.5)
            if self._door:
                self._door.open(scheduler, plugin, api, members.open_routes())
            if tenancy:
                await tenancy.move_in(
                    lambda: members.new_invitation(_AGENTS_INVITED_FOR, self._addresses)[0], machine.flags
                )
            if controller.shared:
                sockets.callback(open_shared_socket(machine.home, admitting(api, self._callers.meet)).close)
            gc.freeze()  # what Dask's import made never dies, so no collection need walk it
            serving = machine.serve_socket(API_SOCKET, api, self._callers.meet)
            await (machine.until_stopped(serving, tenancy.stay()) if tenancy else serving)

        try:
            await machine.until_stopped(
                asyncio.shield(agent_plugin.work),  # which is still needed to stop the DVMs
                open_up(),
                plugin.keep_time(),
                keep_tidy(controller),
                stdin.close_abandoned(),
                stdin.cancel_untethered(),
                *([machine.keeper.keep_alive()] if controller.shared else []),
            )
        finally:
            sockets.close()
            await sites.close()
            await agent_plugin.teardown(worker)
            if self._door:
                self._door.stop()
            await api.close_all_connections()

    def _routes(self, stdin: StdinRoutes, members: MemberRoutes) -> list[Route]:
        controller = self._controller
        team = TeamRoutes(controller, self._callers, self._whereabouts)
        routes = common_routes(controller)
        for part in (ShardRoutes(controller), stdin, team, members, self._machine):
            routes += part.routes()
        routes = guarded(controller, [*routes, ("POST", "/v1/down", self._bring_down)])
        if os.environ.get("HIRSEL_CHECK_API"):
            from hirsel.controller.api.schema.checking import checked

            routes = checked(routes)
        return routes

    def _whereabouts(self) -> tuple[list[str], str]:
        return (
            (self._door.addresses(), self._door.authority.server_fingerprint)
            if self._door
            else ([], "0" * 64)
        )

    async def _bring_down(self, call: Call) -> View:
        # A caller that gives up must not leave the pool half down.
        closing = self._close(call.flag("keep_jobs"), call.flag("force"), call.duration("grace"))
        return await self._chores.see_through(closing)

    async def _close(self, keep_jobs: bool, force: bool, grace: float | None) -> View:
        cancelled = [] if keep_jobs else await wind_down(self._controller, force, grace)
        if self._tenancy and not keep_jobs:
            await self._sites.close()
            await self._tenancy.move_out()
        self._down = not keep_jobs
        asyncio.get_running_loop().call_later(0.01, self._machine.stopping.set)
        left = len(self._controller.pool.state.jobs)
        return {"pid": os.getpid(), "cancelled": [str(job) for job in cancelled], "unfinished": left}
