"""This module chooses the pool that the self-test uses: the one that runs here, or a temporary one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hirsel.client.http import ask
from hirsel.client.launch import daemon_command, own_endpoint
from hirsel.client.pool import InnerPool
from hirsel.config.settings import NodeSettings, load_settings
from hirsel.home.files import lock_holder
from hirsel.home.layout import Home
from hirsel.home.prepare import remove_socket_folder
from hirsel.home.records import saved_flags
from hirsel.model.errors import HirselError, Unavailable
from hirsel.selftest.interrupts import Interrupts
from hirsel.selftest.placement import existing_devices, may_cut, why_no_job_starts
from hirsel.selftest.results import CheckFailed, View
from hirsel.selftest.waiting import polls

_START_TIMEOUT = 90.0
_STOP_TIMEOUT = 20.0


@dataclass(frozen=True)
class Target:
    """A target is the pool under test, together with this machine's node in it."""

    pool: InnerPool
    node: str
    settings: NodeSettings
    description: str
    temporary: bool = False
    may_cut: bool = False
    """The pool could meet a request for a MIG instance by making a new one."""


@contextlib.contextmanager
def open_target(
    pool: InnerPool, config: str | None, folder: Path, interrupts: Interrupts
) -> Iterator[Target]:
    """Use `pool` if it can start a job here. Otherwise start a temporary one, whose home is in `folder`."""
    home = pool.location.home
    if config:
        flags, why = {"config": config}, "--config was given"
    else:
        flags = saved_flags(home) if home else {}
        if isinstance(found := _running_pool(pool, flags), Target):
            yield found
            return
        why = found
    description = f"a temporary private pool is used, since {why}"
    with _temporary_pool(Home(folder / "pool"), flags, {}, interrupts) as own:
        (node,), settings = own.status()["nodes"], load_settings(flags).node
        if not (may_cut(node) and any(card["mig_instances"] for card in node["gpus"])):
            yield Target(own, node["name"], settings, description, temporary=True)
            return
    # A pool that is shown a card only through its instances never cuts that card.
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(existing_devices(node))}
    with _temporary_pool(Home(folder / "uncut"), flags, visible, interrupts) as own:
        yield Target(own, node["name"], settings, description, temporary=True)


def _running_pool(pool: InnerPool, flags: dict[str, Any]) -> Target | str:
    """Return the running pool as the target, or else the reason for using a temporary one."""
    home = pool.location.home
    # Only a user who can read the pool's options knows which cards another pool may use in its place.
    replaceable = home is not None and not pool.location.named
    try:
        status = pool.status()
        node = _own_node(pool, status["nodes"])
    except Unavailable:
        if home and replaceable and not lock_holder(home.daemon_lock):
            return "no pool is running on this machine"
        raise
    if node is None:
        if pool.location.named:
            raise CheckFailed("the pool has no node on this machine; run the self-test on one of its nodes")
        return "the pool has no node on this machine"
    if replaceable and (obstacle := status["paused"] or why_no_job_starts(node)):
        if node["state"] == "lost" and home and lock_holder(home.daemon_lock):
            raise CheckFailed(f"node {node['name']} is lost, although its agent runs; see {home.daemon_log}")
        return f"the running pool can start no job here now: {obstacle}"
    settings = load_settings(flags).node if home else NodeSettings()
    # The node's word outranks a config file that may have changed since. An older pool does not give it.
    settings = replace(settings, **{key: node[key] for key in ("overrun", "overrun_after") if key in node})
    description = f"the running pool is used, whose node here has Hirsel {node['version']}"
    return Target(pool, node["name"], settings, description, may_cut=may_cut(node))


def _own_node(pool: InnerPool, nodes: list[View]) -> View | None:
    """Find this machine's node by the id in its home, by the process behind the socket, or by host name."""
    home, own_id, peer = pool.location.home, None, None
    if home and os.path.exists(home.node_id):
        own_id = Path(home.node_id).read_text().strip()
    if home is None:
        with pool.location.open() as connection:
            if connection.family == socket.AF_UNIX:
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                peer, _uid, _gid = struct.unpack("3i", credentials)
    host = os.uname().nodename
    names = {host, host.partition(".")[0], os.environ.get("SLURMD_NODENAME")}

    def evidence(node: View) -> tuple[bool, bool, bool]:
        return node["id"] == own_id, bool(peer) and node["agent_pid"] == peer, node["name"] in names

    return max((node for node in nodes if any(evidence(node))), key=evidence, default=None)


@contextlib.contextmanager
def _temporary_pool(
    home: Home, flags: dict[str, Any], variables: dict[str, str], interrupts: Interrupts
) -> Iterator[InnerPool]:
    """Run a private pool as a child process. It has this machine's settings, but joins and serves nobody."""
    flags = {name: value for name, value in flags.items() if name != "listen"}
    if load_settings(flags).pool.listen:  # a flag can replace the config's address, but cannot remove it
        flags["listen"] = "127.0.0.1:0"
    request = {"flags": flags, "foreground": True, "slurm": False, "shared": False}
    env = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"} | variables
    os.mkdir(home.path, 0o700)
    log = Path(home.path, "output.log")
    with contextlib.ExitStack() as cleanup:
        with interrupts.deferred(), log.open("wb") as output:
            daemon = subprocess.Popen(
                daemon_command(home, request),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            cleanup.callback(_stop, daemon, home, interrupts)
        if not _becomes_ready(daemon, home, _START_TIMEOUT):
            last_lines = "; ".join(log.read_text(errors="replace").splitlines()[-3:])
            raise CheckFailed(f"a temporary pool did not start: {last_lines or 'it gave no reason'}")
        pool = cleanup.enter_context(InnerPool(home.path))
        pool.location.token = None  # HIRSEL_TOKEN belongs to another pool
        yield pool


def _becomes_ready(daemon: subprocess.Popen[bytes], home: Home, timeout: float) -> bool:
    for _ in polls(timeout):
        if daemon.poll() is not None:
            break
        with contextlib.suppress(Unavailable):
            own_endpoint(home).open().close()
            return True
    return False


def _stop(daemon: subprocess.Popen[bytes], home: Home, interrupts: Interrupts) -> None:
    with interrupts.deferred():
        _becomes_ready(daemon, home, _STOP_TIMEOUT)  # only a daemon that has started stops its own children
        try:
            ask(own_endpoint(home), "POST", "/v1/down", {"force": True, "grace": 0}, _STOP_TIMEOUT)
        except HirselError:
            daemon.terminate()
        try:
            daemon.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            daemon.kill()
        # A daemon that crashed or hung has not dismissed its keeper.
        if keeper := lock_holder(home.keeper_lock):
            with contextlib.suppress(ProcessLookupError):
                os.kill(keeper, signal.SIGKILL)
        remove_socket_folder(home)
