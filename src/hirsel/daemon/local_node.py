"""This module holds what every daemon has, whether or not it runs the controller."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import hirsel
from hirsel.config.settings import Settings
from hirsel.daemon.own_log import rotate
from hirsel.daemon.readiness import Starter
from hirsel.daemon.users_folder import settle_users_folder
from hirsel.dvm.prrte import find_prrte
from hirsel.home.extras import install_command
from hirsel.home.files import remove_file, write_json
from hirsel.home.layout import KEEPER_SOCKET, Home
from hirsel.home.prepare import make_socket_folder, node_id, remove_socket_folder
from hirsel.model.errors import HirselError
from hirsel.model.gpus.monitor_settings import warns_of_choice
from hirsel.model.pods import OwnNode
from hirsel.model.records import NodeInfo
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.node.host_limits import usable_memory, usable_millicpus
from hirsel.node.keeper.cgroup_tree import remove_trees
from hirsel.node.keeper_router import Keepers
from hirsel.node.probe import Probe
from hirsel.node.reconciler import DeviceReconciler

if TYPE_CHECKING:
    from tornado.httpserver import HTTPServer

    from hirsel.transport.unix_sockets import OnConnect

logger = logging.getLogger(__name__)


def default_name(home: Home) -> str:
    return re.sub(r"[^-A-Za-z0-9_.]", "-", home.hostname).strip("-_.") or "node"


class LocalNode:
    """This machine's keepers, probe, device reconciler and Unix socket, and the daemon's stop signal."""

    def __init__(
        self,
        home: Home,
        settings: Settings,
        flags: dict[str, Any],
        starter: Starter,
        cores: int | None = None,
    ) -> None:
        """`cores` is the most that it offers by default, if that is not all that it may use."""
        self._millicpus = min(usable_millicpus(), 1000 * cores) if cores else usable_millicpus()
        self.home, self.settings, self.flags, self.starter = home, settings, flags, starter
        self.node = node_id(home)
        self._name = settings.node.name or default_name(home)
        self.stopping = asyncio.Event()
        self._lock = os.stat(home.daemon_lock)
        settle_users_folder(home, settings.node.users_folder)
        make_socket_folder(home)
        self.keeper = Keepers(home)
        self.keeper.warm_up()
        self.probe = Probe(settings.devices, self.node, Path(home.card_faults), home.host)
        self.reconciler = DeviceReconciler(home, settings.node, self.probe)
        self.probe.start()

    def info(self) -> NodeInfo:
        node = self.settings.node
        return NodeInfo(
            id=self.node,
            name=self._name,
            millicpus=node.cpus or self._millicpus,
            memory_bytes=usable_memory() if node.mem is None else node.mem,
            labels=node.labels,
            hostname=self.home.hostname,
            logs=self.home.logs,
            max_log=node.max_log,
            agent_pid=os.getpid(),
            version=hirsel.__version__,
            revision=KEEPER_REVISION,
            address=node.address,
            stops_overruns=node.overrun == "stop",
            overrun_after=node.overrun_after,
            mem_overrun=node.mem_overrun,
            foreign_tolerance=node.foreign_tolerance,
            installs_prrte=None if find_prrte() else install_command("mpi"),
        )

    async def restore(self, _: object) -> Any:
        return await asyncio.shield(self.reconciler.restore())

    async def own_node(self, _: object) -> Any:
        """Describe this node. Like `restore`, it is answered whether or not there is a controller."""
        return msgspec.to_builtins(OwnNode(self.node, self._name, await self.reconciler.last_cards()))

    def save_options(self, flags: dict[str, Any], listen: str | None = None) -> None:
        options = {"flags": flags, "foreground": self.starter.foreground, "listen": listen}
        write_json(self.home.daemon_options, options)

    def catch_signals(self) -> None:
        """Make a signal stop the daemon and leave the jobs running."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    async def until_stopped(self, *work: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> None:
        """Run these until one ends or fails, or the daemon is told to stop."""
        tasks = [asyncio.ensure_future(each) for each in (*work, self.stopping.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def serve_socket(self, name: str, server: HTTPServer, on_connect: OnConnect | None = None) -> None:
        """Declare the daemon ready, and serve until the home is deleted."""
        from hirsel.transport.unix_sockets import owner_socket

        for finding in await self.reconciler.last_findings() if self.starter.foreground else ():
            if warns_of_choice(finding.level, finding.subject):  # in the background, the command says it
                logger.warning("%s: %s", finding.subject, finding.text)
        socket = owner_socket(self.home.socket(name), server, on_connect)
        self.starter.ready()
        try:
            while self.has_its_home():
                if not os.path.exists(socket.path):  # a cleaner of /tmp took it
                    socket.close()
                    make_socket_folder(self.home)
                    socket = owner_socket(self.home.socket(name), server, on_connect)
                rotate(self.home.daemon_log)
                await asyncio.sleep(2)
            logger.warning("stopping, because %s was deleted", self.home.path)
        finally:
            socket.close()
            remove_file(socket.path)

    def has_its_home(self) -> bool:
        """Say whether the home is still the one that this daemon started in, and was not deleted."""
        return _is_still(self.home.daemon_lock, self._lock)

    async def release(self) -> None:
        """Leave nothing behind but a keeper that still has ranks."""
        if not self.has_its_home() and not os.path.exists(self.home.socket(KEEPER_SOCKET)):
            return  # the keeper cannot be reached, and waiting for it would hold up a restore
        with contextlib.suppress(HirselError, OSError):
            await self.keeper.dismiss()
            if not self.keeper.any_runs():
                remove_socket_folder(self.home)
                remove_trees(self.node)


def _is_still(path: str, was: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), was)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
