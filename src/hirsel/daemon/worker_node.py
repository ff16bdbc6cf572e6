"""This module runs a joined node. A Dask worker never reconnects, so each link gets a new one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import time
from typing import Any

import distributed
from msgspec.structs import replace

from hirsel.client.endpoints import member_endpoint, read_membership
from hirsel.client.http import Connection
from hirsel.daemon.enrolment import KNOCK
from hirsel.daemon.local_node import LocalNode
from hirsel.daemon.shared_socket import open_shared_socket, settle_sharing, stop_sharing
from hirsel.daemon.user_proxy import UserProxy
from hirsel.home.files import read_json
from hirsel.home.layout import NODE_SOCKET
from hirsel.model.addresses import format_address
from hirsel.model.errors import Conflict, HirselError, Removed, Unavailable, Unlisted
from hirsel.model.routes import ROUTES
from hirsel.model.text import counted, first_of
from hirsel.node.agent import Agent
from hirsel.node.dask_plugin import AgentPlugin
from hirsel.transport.dask_servers import MemberSecurity, make_worker
from hirsel.transport.http_server import Call, bind, http_server
from hirsel.transport.unix_sockets import PeerSocket
from hirsel.trust import tls

logger = logging.getLogger(__name__)

_FIRST_TRIES_FOR = 8.0


class WorkerNode:
    """The daemon on a joined node. It keeps the agent linked to the controller, and serves `hirsel down`."""

    def __init__(self, local_node: LocalNode) -> None:
        self._local_node, home = local_node, local_node.home
        self._read_certificate()
        self._agent = Agent(home, local_node.info(), local_node.reconciler, local_node.keeper)
        self._leaving: asyncio.Task[None] | None = None
        self._shared: PeerSocket | None = None

    def _read_certificate(self) -> None:
        home = self._local_node.home
        membership = read_membership(home)
        self._endpoint = member_endpoint(home, membership)
        self._security = MemberSecurity(tls.member_context(tls.DASK, membership["authority"], home.node_key))

    async def serve(self) -> None:
        self._share(os.path.exists(self._local_node.home.shared_mark))

        async def open_up() -> None:
            if not self._local_node.starter.patient:
                await self._agent.joined.wait()
            self._local_node.save_options(self._local_node.flags)
            groups = {"daemon": self, "node": self._local_node}
            routes = bind((route for route in ROUTES if route.group in groups), groups)
            await self._local_node.serve_socket(NODE_SOCKET, http_server(routes))

        try:
            await self._local_node.until_stopped(
                self._stay_linked(),
                self._local_node.keeper.keep_alive(),
                self._agent.watchdog.run(),
                self._local_node.reconciler.keep_leases(),
                open_up(),
            )
        except Removed:
            self._local_node.keeper.end_ranks()  # they were written off before it could be removed
            raise

    async def _stay_linked(self) -> None:
        began, complaint = time.monotonic(), None
        while True:
            try:
                await self._link_once()
                complaint = None
            except (Unavailable, Conflict, Unlisted) as error:
                # A service waits for its controller without end; a person at a terminal is told.
                patient = self._agent.joined.is_set() or self._local_node.starter.patient
                if not patient and (
                    not isinstance(error, Unavailable) or time.monotonic() - began > _FIRST_TRIES_FOR
                ):
                    raise
                if isinstance(error, Conflict):  # the controller that it obeys may be at another address
                    self._endpoint.addresses = [*self._endpoint.addresses[1:], self._endpoint.addresses[0]]
                if isinstance(error, Unlisted):  # `hirsel join` may have got it a new one by now
                    self._read_certificate()
                if complaint != str(error):
                    logger.warning("%s; trying again", complaint := str(error))
            await asyncio.sleep(0.5)

    def _knock(self) -> tuple[str, tuple[str, int], dict[str, Any]]:
        """Return this node's address on the route to the controller, the controller's, and its answer."""
        # `hirsel join` with a new invitation tells a running agent where the controller has moved.
        addresses = (read_json(self._local_node.home.membership) or {}).get("addresses")
        if addresses and set(addresses) != set(self._endpoint.addresses):
            self._endpoint.addresses = addresses
        knock = {"name": self._agent.info.name} | KNOCK
        with contextlib.closing(Connection(self._endpoint)) as connection:
            answer = connection.request("POST", "/v1/knock", knock, 5)
            return connection.socket.getsockname()[0], connection.socket.getpeername()[:2], answer

    async def _link_once(self) -> None:
        own, controller, answer = await asyncio.to_thread(self._knock)
        dask = answer["dask"]
        self._share(answer["shared"])
        address = self._local_node.settings.node.address or own
        self._agent.info = replace(self._agent.info, address=address, controller_address=controller[0])
        plugin = AgentPlugin(self._agent)
        worker = make_worker("tls://" + format_address(*controller), plugin, self._security)
        try:
            await worker
            assert plugin.work is not None
            await asyncio.wait([plugin.work])
            if not plugin.work.cancelled():  # Dask cancels it when the scheduler goes
                plugin.work.result()
        except HirselError:
            raise
        except Exception as error:
            ours = distributed.__version__
            versions = f"; it has Dask {dask} and this node {ours}, so install one on both" * (dask != ours)
            raise Unavailable(f"cannot link to the controller: {error}{versions}") from None
        finally:
            await plugin.teardown(worker)
            await worker.discard()

    def open(self) -> socket.socket:
        """Connect to the controller, with the node's present certificate."""
        return self._endpoint.open()

    def _share(self, shared: bool) -> None:
        home = self._local_node.home
        if shared and self._shared is None:
            settle_sharing(home, True)
            self._shared = open_shared_socket(home, UserProxy(self).serve)
        elif not shared and self._shared is not None:
            self._shared.close()
            self._shared = None
            stop_sharing(home)

    async def bring_down(self, call: Call) -> dict[str, Any]:
        jobs = [] if call.flag("keep_jobs") else await self._running_jobs()
        if jobs and not call.flag("force"):
            raise Conflict(
                f"this node still runs ranks of {counted(len(jobs), 'job')} ({first_of(jobs)})\n"
                "--force ends them here and requeues them, and --keep-jobs stops only the agent."
            )
        self._leaving = self._leaving or asyncio.create_task(self._leave(call.flag("keep_jobs"), bool(jobs)))
        await asyncio.shield(self._leaving)
        return {"pid": os.getpid(), "requeued": [str(job) for job in jobs]}

    async def _running_jobs(self) -> list[int]:
        jobs = await self._agent.running_jobs()
        return await self._local_node.keeper.running_jobs() if jobs is None else jobs

    async def _leave(self, keep_jobs: bool, busy: bool) -> None:
        if not keep_jobs:
            self._agent.take_leave()
        if busy:
            self._local_node.keeper.end_ranks()
            while await self._running_jobs():
                await asyncio.sleep(0.1)
        # Once its last reports are out.
        asyncio.get_running_loop().call_later(0.1, self._local_node.stopping.set)
