"""This module runs the device plugin."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from hirsel.client.launch import launch
from hirsel.client.pool import InnerPool
from hirsel.config.kubernetes import KubernetesSettings
from hirsel.home.files import try_lock
from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders
from hirsel.kubernetes.cdi import CdiFiles
from hirsel.kubernetes.endpoint import Endpoint, socket_path
from hirsel.kubernetes.inventory_store import InventoryStore
from hirsel.kubernetes.pods import PodWatch
from hirsel.kubernetes.reconciler import InventoryReconciler
from hirsel.kubernetes.resources import resources_of
from hirsel.kubernetes.service import Service
from hirsel.model.errors import BadRequest, Conflict, HirselError
from hirsel.model.text import counted

_REGISTER_INTERVAL = 0.1
"""After a reboot the kubelet gives plugins about a second to register, and then rejects their pods."""
_RECONCILE_INTERVAL = 1.0


class Plugin:
    """The plugin has two threads: one keeps the sockets registered, and the other runs the reconciler."""

    def __init__(
        self, home: Home, pool: InnerPool, settings: KubernetesSettings, say: Callable[[str], None]
    ) -> None:
        self._home, self._pool, self._settings, self._say = home, pool, settings, say
        resources = resources_of(settings)
        socket_path(settings.plugin_dir, "")
        if os.path.exists(home.host) and os.stat(home.host).st_uid != os.geteuid():
            raise Conflict(f"the pool in {home.path} is another user's; run its agent and the plugin as root")
        make_folders(home)
        self._folder_lock: int | None = None
        self._claim_folder()
        if try_lock(home.plugin_lock) is None:
            raise Conflict(f"a device plugin already runs in {home.path}")
        self._store = InventoryStore(resources, home.plugin_slots)
        if not resources:
            raise BadRequest(
                "nothing is offered to Kubernetes; use --offer gpu=all, or `offer` under [kubernetes]\n"
                "To give everything back to the pool, offer a count of 0."
            )
        pods = PodWatch(settings.pod_resources_socket, settings.plugin_dir)
        cdi = CdiFiles(settings) if settings.cdi else None
        self._reconciler = InventoryReconciler(home, pool, self._store, pods, cdi, self._tell)
        self._endpoints: dict[str, Endpoint] = {}
        self._told: dict[str, str] = {}
        self._stopping = threading.Event()
        self._failure: BaseException | None = None

    def run(self, flags: dict[str, Any]) -> None:
        """Serve until a signal, and keep the leases.

        `flags` are for the pool or the agent, if none runs here.
        """
        started = launch(self._home, {"flags": flags, "patient": True})
        if started and not os.path.exists(self._home.membership):
            self._say(f"started a private pool in {self._home.path}, as none ran there")
        if resuming := bool(self._store.inventory.slots):  # pods may be waiting, so the pool is asked later
            self._reconciler.refresh_node(timeout=1.0)
        else:
            self._reconciler.check()
            self._reconciler.round()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stopping.set())
        threading.Thread(target=self._keep_reconciling, args=(started, resuming), daemon=True).start()
        try:
            while not self._stopping.is_set():
                self._register_endpoints()
                self._stopping.wait(_REGISTER_INTERVAL)
        finally:
            for endpoint in self._endpoints.values():
                endpoint.close()
        if self._failure:
            raise self._failure

    def _claim_folder(self) -> None:
        """Lock the folder, or two homes' plugins would offer the same cards and replace the sockets."""
        if self._folder_lock is None:
            try:
                self._folder_lock = os.open(self._settings.plugin_dir, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(self._folder_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Conflict(
                    f"a device plugin of Hirsel already runs in {self._settings.plugin_dir}"
                ) from None
            except OSError:
                pass  # the kubelet has yet to make it

    def _register_endpoints(self) -> None:
        self._claim_folder()
        with self._store.changed:
            names = sorted(self._store.inventory.names() | self._endpoints.keys())
        problem = None
        for name in names:
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(
                    Service(name, self._store, self._settings), self._settings.plugin_dir
                )
            try:
                if self._endpoints[name].ensure_registered():
                    ids = counted(len(self._store.inventory.by_id(name)), "id")
                    self._say(f"registered {name}, with {ids}")
            except HirselError as error:
                problem = problem or str(error)
        self._tell("kubelet", problem)

    def _keep_reconciling(self, own_pool: bool, unchecked: bool) -> None:
        try:
            if unchecked:
                self._reconciler.check()
                self._reconciler.round()
            while not self._stopping.wait(_RECONCILE_INTERVAL):
                try:
                    # Nobody else looks after a pool that was started for the plugin.
                    private = own_pool and not os.path.exists(self._home.membership)
                    if private and self._pool.location.fate() == "crashed":
                        with contextlib.suppress(HirselError):
                            launch(self._home, {})
                    self._reconciler.round()
                except HirselError as error:
                    self._tell("disk", str(error))
        except BaseException as error:  # a defect must not leave a plugin that looks well and hears nothing
            self._failure = error
            self._stopping.set()

    def _tell(self, topic: str, text: str | None) -> None:
        if text is None:
            self._told.pop(topic, None)
        elif self._told.get(topic) != text:
            self._told[topic] = text
            self._say(text)
