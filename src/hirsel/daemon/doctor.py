"""This module gathers the findings of `hirsel doctor`. With no pool running, it probes the machine itself."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from hirsel.client.pool import InnerPool
from hirsel.config.settings import load_settings
from hirsel.controller.store import damage
from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.daemon.local_node import default_name
from hirsel.daemon.logind import logout_finding
from hirsel.devices.registry import check_settings
from hirsel.home.disk_use import list_folders, short_disk
from hirsel.home.disks import is_networked, shortage
from hirsel.home.files import lock_holder, read_json
from hirsel.home.high_water import HighWaterFile
from hirsel.home.layout import Home
from hirsel.home.records import is_elsewhere, saved_flags
from hirsel.home.users import own_name
from hirsel.model.disk_use import PRUNE_ADVICE
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Finding
from hirsel.model.text import counted
from hirsel.node.keeper.cgroup_tree import tree_of
from hirsel.node.keeper.cgroups import delegated_cgroup
from hirsel.node.probe import Probe
from hirsel.node.reconciler.guests import GuestWatch


def examine(pool: InnerPool, config: str | None) -> list[dict[str, Any]]:
    home = pool.location.home
    own: list[Finding] = []
    theirs: list[dict[str, Any]] = []
    try:
        status, theirs = pool.status(), pool.request("GET", "/v1/findings")["findings"]
    except HirselError as error:
        status = None
        own.append(Finding("note", "pool", str(error)))
    if status is not None and status["paused"]:
        own.append(Finding("note", "pool", status["paused"].partition(";")[0]))
    elif status is not None:
        controller = status["controller"]
        port = f"listens on {controller['address']}" if controller["address"] else "opens no TCP port"
        text = f"Hirsel {controller['version']} runs on {controller['host']} and {port}"
        own.append(Finding("ok", "pool", f"{text}, with {counted(len(status['nodes']), 'node')}"))
        if controller["problem"]:
            advice = None if "damaged" in controller["problem"] else "Free some room on that disk."
            own.append(Finding("error", "store", controller["problem"], advice))
    if home is not None:
        own += (*_machine(home), *_store(home))
        if status is None or config:
            theirs = [{"node": default_name(home)} | asdict(finding) for finding in _probe(home, config)]
    return [{"node": None} | asdict(finding) for finding in own] + theirs


def _probe(home: Home, config: str | None) -> tuple[Finding, ...]:
    flags = {"config": config} if config else saved_flags(home)
    settings = load_settings(flags)
    check_settings(settings.devices)
    probe = Probe(settings.devices, home.hostname)
    watch = GuestWatch(settings.node.libvirt, settings.node.guest_grace)
    try:
        survey = asyncio.run(probe.read())
        if any(card.for_guests for card in survey.cards):
            asyncio.run(watch.look())
        return *survey.findings, *watch.findings(survey.cards)
    finally:
        probe.close()


def _store(home: Home) -> Iterator[Finding]:
    """Read the whole store, whether or not a controller has it open."""
    if os.path.exists(home.membership) or is_elsewhere(home, read_json(home.controller_record) or {}):
        return
    backups = BackupFolder(home.backups)
    advice = backups.advice()
    if not os.path.exists(home.store):
        if HighWaterFile(home.high_water).mark.job:
            yield Finding("error", "store", f"{home.store} is missing", advice)
        return
    problem, records = damage.examine(home.store)
    if problem:
        yield Finding("error", "store", f"{home.store} is damaged: {problem}", advice)
    elif records:
        yield Finding("error", "store", f"{home.store} is damaged in {records}", advice)
    else:
        newest = f"its newest backup is {backups.newest()}" if backups.newest() else "it has no backup yet"
        yield Finding("ok", "store", f"it is sound, and {newest}")


def _machine(home: Home) -> Iterator[Finding]:
    folder = str(next(path for path in (Path(home.path), *Path(home.path).parents) if path.exists()))
    if problem := shortage(folder):
        disk = short_disk(folder)
        holders = disk.with_holders(list_folders(home, measure=True)).holders_text() if disk else ""
        advice = f"While the pool runs, {PRUNE_ADVICE}."
        if lock_holder(home.daemon_lock) is None:
            advice = f"Delete other files, or some jobs' folders in {home.logs} or {home.checkpoints}."
        yield Finding("error", "home", problem + holders, advice)
    elif not os.access(folder, os.W_OK):
        yield Finding(
            "error", "home", f"{folder} cannot be written", "Set HIRSEL_HOME to a folder of your own."
        )
    elif is_networked(folder):
        advice = "For many short jobs, set HIRSEL_HOME to a folder on a local disk."
        yield Finding("note", "home", f"{home.path} is on a network file system", advice)
    else:
        yield Finding("ok", "home", home.path)
    pid = lock_holder(home.keeper_lock) or os.getpid()
    cgroup = Path(f"/proc/{pid}/cgroup")
    yield logout_finding(own_name(), cgroup.read_text() if cgroup.exists() else "")
    if tree := tree_of(pid):
        text = f"each rank gets a cgroup of its own, under {tree}, which measures and limits it"
        yield Finding("ok", "processes", text)
    elif delegated := delegated_cgroup(pid):
        yield Finding("ok", "processes", f"each rank gets a cgroup of its own, under {delegated}")
    else:
        text = "ranks get no cgroups, so the watchdog finds and measures their processes in /proc"
        yield Finding("ok", "processes", text)
