"""This module runs the controller's machine: a Dask scheduler, a worker and the API, in one process."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hirsel.controller import user_lookup
from hirsel.controller.api.abandoned_channels import close_abandoned_channels
from hirsel.controller.api.accounts import AccountHandlers
from hirsel.controller.api.attached import release_unread
from hirsel.controller.api.checkpoints import CheckpointHandlers
from hirsel.controller.api.enrolment import EnrolmentHandlers
from hirsel.controller.api.routing import guarded_routes
from hirsel.controller.api.stdin import StdinHandlers
from hirsel.controller.api.tethers import cancel_untethered
from hirsel.controller.authentication import Authenticator
from hirsel.controller.controller import Controller
from hirsel.controller.listeners.agents import ControllerPlugin
from hirsel.controller.mpi.per_user import Sites
from hirsel.controller.notifications.alerts import alert_forever, problems_of
from hirsel.controller.retention import prune_regularly
from hirsel.controller.safekeeping import AutomaticBackups, close_store, watch_store
from hirsel.controller.shutdown import wind_down
from hirsel.controller.store.database import Database
from hirsel.controller.store.members import MemberRegistry
from hirsel.controller.store.records import Store
from hirsel.controller.store.tokens import Tokens
from hirsel.controller.views.jobs import View
from hirsel.daemon.controller_lock import ControllerLock
from hirsel.daemon.local_node import LocalNode
from hirsel.daemon.shared_socket import open_shared_socket
from hirsel.daemon.slurm.allocation import SlurmAllocation
from hirsel.home.background_tasks import BackgroundTasks
from hirsel.home.disks import shortage
from hirsel.home.layout import API_SOCKET
from hirsel.model.addresses import format_address
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.model.routes import ROUTES, Access
from hirsel.node.agent import Agent
from hirsel.node.dask_plugin import AgentPlugin
from hirsel.scheduling.state import events
from hirsel.transport.dask_servers import make_scheduler, make_worker
from hirsel.transport.http_server import BoundRoute, Call, bind, http_server
from hirsel.transport.unix_sockets import admitting

if TYPE_CHECKING:
    from hirsel.controller.listeners.tls import TlsListener

_AGENTS_INVITED_FOR = 900.0


class ControllerNode:
    """The daemon on the controller's machine. It builds the store, the controller and the listeners."""

    def __init__(self, local_node: LocalNode, lock: ControllerLock, listened: str | None) -> None:
        self._local_node, self._lock = local_node, lock
        self._database = Database(local_node.home.store)
        home, settings = local_node.home, local_node.settings.pool
        shared = os.path.exists(home.shared_mark)
        self._controller = Controller(home, settings, Store(self._database), local_node.node, shared)
        clock = self._controller.clock
        self._registry = MemberRegistry(self._database, clock)
        self._authenticator = Authenticator(Tokens(self._database, clock), settings.admins, shared)
        self._slurm = SlurmAllocation(lock.allocation, self._controller) if lock.allocation else None
        listener = self._tls_listener = self._make_tls_listener(listened)
        self._listen = format_address(listener.host, listener.port) if listener else None
        self._addresses = listener.addresses() if listener else []
        self._controller.address = next(iter(self._addresses), None)
        self._down = False
        self._backups = AutomaticBackups(self._controller)
        self._background = BackgroundTasks()

    def _make_tls_listener(self, listened: str | None) -> TlsListener | None:
        listen = self._local_node.settings.pool.listen
        # Nodes that have joined must find the controller where they left it.
        awaited = self._slurm.resumed if self._slurm else self._registry.has_members()
        if listened and (listen is None or listen.endswith(":0")) and awaited:
            listen = listened
        elif self._slurm:
            listen = listen or "0.0.0.0:0"
        if listen is None:
            return None
        from hirsel.controller.listeners.tls import TlsListener
        from hirsel.trust.authority import Authority

        return TlsListener(Authority(self._local_node.home), self._registry, self._authenticator, listen)

    async def serve(self) -> None:
        local_node, controller = self._local_node, self._controller
        local_node.save_options(local_node.flags, self._listen)
        self._lock.record("running", self._addresses)
        try:
            controller.check_clock()
            await self._run()
            if self._down:
                await self._backups.back_up_if_due()
        finally:
            controller.apply(events.Tallied())
            controller.flush()
            controller.clock.store()
            controller.sessions.drop_all()
            controller.history.close(local_node.has_its_home())
            close_store(controller, local_node.has_its_home())
        if not local_node.has_its_home():  # another pool may be there by now
            return
        with contextlib.suppress(HirselError):  # the disk may be full, or the home gone
            self._lock.record("down" if self._down else "stopped", self._addresses)
            if self._down:
                local_node.save_options({}, self._listen)

    async def _run(self) -> None:
        local_node, controller = self._local_node, self._controller
        admins_urls = controller.settings.notify
        await controller.url_checker.check(None, admins_urls, "[pool] notify")
        sites = self._sites = Sites(controller)
        user_lookup.refresh_at_start(controller)
        plugin = ControllerPlugin(controller, sites)
        scheduler = make_scheduler(plugin, sites.own.plugin)
        await scheduler
        sites.start(scheduler)
        info, slurm = local_node.info(), self._slurm
        if slurm:  # it only holds `prte`; a node of the allocation gets an agent of its own, this one too
            info = replace(info, name=f"controller@{info.name}", bystander=True)
        agent = Agent(local_node.home, info, local_node.reconciler, local_node.keeper)
        agent_plugin = AgentPlugin(agent)
        worker = await make_worker(scheduler.address, agent_plugin)
        assert agent_plugin.work is not None
        members = EnrolmentHandlers(controller, self._registry, self._tls_listener)
        stdin = StdinHandlers(controller)
        api = http_server(self._routes(stdin, members), identify=self._authenticator.identify)
        sockets = contextlib.ExitStack()

        async def open_up() -> None:
            while not agent.joined.is_set():
                if controller.store_problem:
                    raise StoreFailed(controller.store_problem)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(agent.joined.wait(), 0.5)
            if self._tls_listener:
                invited = (route for route in ROUTES if route.access is Access.INVITED)
                self._tls_listener.open(scheduler, plugin, api, bind(invited, {"enrolment": members}))
            if slurm:
                await slurm.start_agents(
                    lambda: members.new_invitation(_AGENTS_INVITED_FOR, self._addresses)[0], local_node.flags
                )
            if controller.shared:
                sockets.callback(
                    open_shared_socket(local_node.home, admitting(api, self._authenticator.on_connect)).close
                )
            gc.freeze()  # what Dask's import made never dies, so no collection need walk it
            # A full collection walks every job. Nodes' readings would set one off every few seconds.
            gc.set_threshold(*gc.get_threshold()[:2], 100)
            serving = local_node.serve_socket(API_SOCKET, api, self._authenticator.on_connect)
            await (local_node.until_stopped(serving, slurm.wait_for_end()) if slurm else serving)

        try:
            await local_node.until_stopped(
                asyncio.shield(agent_plugin.work),  # which is still needed to stop the DVMs
                open_up(),
                plugin.tick_forever(),
                prune_regularly(controller),
                self._backups.back_up_regularly(),
                watch_store(controller),
                controller.outbox.deliver_forever(),
                *([alert_forever(controller.outbox, admins_urls, self._problems)] if admins_urls else []),
                user_lookup.keep_refreshed(controller),
                stdin.close_abandoned(),
                close_abandoned_channels(controller),
                release_unread(controller),
                cancel_untethered(controller),
                agent.watchdog.run(),
                *([local_node.keeper.keep_alive()] if controller.shared else []),
            )
        finally:
            sockets.close()
            await sites.close()
            await agent_plugin.teardown(worker)
            if self._tls_listener:
                self._tls_listener.stop()
            await api.close_all_connections()

    def _problems(self) -> Iterator[tuple[str, str]]:
        controller = self._controller
        return problems_of(controller.view, shortage(controller.home.path) or controller.store_problem)

    def _routes(self, stdin: StdinHandlers, members: EnrolmentHandlers) -> list[BoundRoute]:
        return guarded_routes(
            self._controller,
            (route for route in ROUTES if route.access is not Access.INVITED),
            accounts=AccountHandlers(self._controller, self._authenticator, self._locate),
            checkpoints=CheckpointHandlers(self._controller),
            stdin=stdin,
            enrolment=members,
            node=self._local_node,
            daemon=self,
        )

    def _locate(self) -> tuple[list[str], str]:
        if (listener := self._tls_listener) is None:
            return [], "0" * 64
        return listener.addresses(), listener.authority.server_fingerprint

    async def bring_down(self, call: Call) -> View:
        # A caller that gives up must not leave the pool half down.
        closing = self._close(call.flag("keep_jobs"), call.flag("force"), call.duration("grace"))
        return await self._background.see_through(closing)

    async def _close(self, keep_jobs: bool, force: bool, grace: float | None) -> View:
        cancelled = [] if keep_jobs else await wind_down(self._controller, force, grace)
        if self._slurm and not keep_jobs:
            await self._sites.close()
            await self._slurm.stop_agents()
        self._down = not keep_jobs
        if self._down and not self._slurm:  # a Slurm pool that is down still takes jobs, and shows them
            self._controller.down_for_good.set()
        asyncio.get_running_loop().call_later(0.01, self._local_node.stopping.set)
        left = len(self._controller.pool.state.jobs)
        return {"pid": os.getpid(), "cancelled": [str(job) for job in cancelled], "unfinished": left}
