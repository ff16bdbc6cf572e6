"""This module restores a backup into a home whose pool is down. What the home held is kept."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec

from hirsel.controller.store import archive, damage
from hirsel.controller.store.archive import Manifest
from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.continuity import FAR_AHEAD, Continuity
from hirsel.controller.store.database import Database
from hirsel.controller.store.members import MemberRegistry
from hirsel.controller.store.records import Store
from hirsel.controller.store.tokens import Tokens
from hirsel.home.files import read_json, remove_file, try_lock, write_file, write_json
from hirsel.home.high_water import HighWaterFile
from hirsel.home.layout import Home, default_config_path
from hirsel.home.prepare import make_folders
from hirsel.home.processes import DAEMON, processes_of
from hirsel.home.records import is_elsewhere
from hirsel.model.errors import BadRequest, Conflict, Denied, HirselError
from hirsel.model.limits import MAX_CONFIG_BYTES
from hirsel.model.messages import HighWater
from hirsel.model.text import quoted_path
from hirsel.model.units import format_size
from hirsel.slurm.record import is_slurms, may_still_run

_IDS_A_SECOND = 10
"""Ids skip further the older the backup is, so that two restores of one backup give different ones."""
_STOP_TIMEOUT = 10.0
_STORE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def restore(home: Home, path: str) -> dict[str, Any]:
    """Check and prepare the whole backup apart, and only then put it in place. Return what it revived."""
    os.umask(0o077)
    with contextlib.ExitStack() as held:
        backup, manifest = _open(held, path)
        if manifest.shared and os.geteuid() != 0:
            raise Denied("this is the backup of a shared pool, which only root can restore")
        _lock(held, home)
        try:
            staged = Home(held.enter_context(tempfile.TemporaryDirectory(prefix=".restore-", dir=home.path)))
            _unpack(backup, path, staged)
            report = _begin_generation(home, staged, manifest)
            kept = _keep_earlier(home, staged)
            config = _put_in_place(home, staged, manifest)
        except OSError as error:
            raise HirselError(f"cannot restore into {home.path}: {error.strerror}") from None
    facts = {"home": home.path, "made_at": manifest.made_at, "made_on": manifest.host}
    return facts | report | {"kept": kept, "config": config, "moved": manifest.host != home.hostname}


def _open(held: contextlib.ExitStack, path: str) -> tuple[zipfile.ZipFile, Manifest]:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise BadRequest(f"{quoted_path(path)} is not a plain file")
        backup = held.enter_context(zipfile.ZipFile(path))
        with backup.open(archive.MANIFEST) as file:
            fields = msgspec.json.decode(file.read(MAX_CONFIG_BYTES), type=dict[str, Any])
        if fields["format"] > archive.FORMAT:
            raise BadRequest(f"{quoted_path(path)} is a backup from a newer release; upgrade Hirsel")
        return backup, msgspec.convert(fields, Manifest)
    except OSError as error:
        raise BadRequest(f"cannot read {quoted_path(path)}: {error.strerror}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        KeyError,
        TypeError,
        msgspec.MsgspecError,
    ):
        raise BadRequest(
            f"{quoted_path(path)} is not a backup that `hirsel backup` made, or is cut short or damaged"
        ) from None


def _lock(held: contextlib.ExitStack, home: Home) -> None:
    if os.path.exists(home.membership):
        raise Conflict(
            "this machine has joined a pool; `hirsel leave` first, or set HIRSEL_HOME to a new folder"
        )
    running = Conflict(f"a pool runs in {home.path}; stop it first, with `hirsel down --keep-jobs`")
    make_folders(home)
    for path in (home.daemon_lock, home.controller_lock):
        if (lock := try_lock(path)) is None:
            raise running
        held.callback(os.close, lock)
    record: dict[str, Any] = {}
    with contextlib.suppress(HirselError):
        record = read_json(home.controller_record) or {}
    if is_slurms(record) and may_still_run(record):
        raise running
    if not is_slurms(record) and is_elsewhere(home, record) and record.get("state") == "running":
        raise Conflict(
            f"the pool in {home.path} may still run on {record['host']}; bring it down there\n"
            "If that machine is gone, restore into a new HIRSEL_HOME."
        )
    deadline = time.monotonic() + _STOP_TIMEOUT
    while processes_of(home.path, DAEMON):  # one whose home was deleted is about to notice
        if time.monotonic() > deadline:
            raise running
        time.sleep(0.1)


def _unpack(backup: zipfile.ZipFile, path: str, staged: Home) -> None:
    wanted = {archive.STORE, archive.CONFIG, *archive.AUTHORITY}
    members = [member for member in backup.infolist() if member.filename in wanted]
    size, free = sum(member.file_size for member in members), shutil.disk_usage(staged.path).free
    if size > free:
        raise HirselError(f"the backup needs {format_size(size)}, and that disk has {format_size(free)} free")
    try:
        backup.extractall(staged.path, members)
        problem = damage.examine(staged.store)[0]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        problem = str(error)
    if problem:
        raise BadRequest(f"the backup {quoted_path(path)} is damaged ({problem}); nothing was changed")


def _begin_generation(home: Home, staged: Home, manifest: Manifest) -> dict[str, Any]:
    with contextlib.closing(Database(staged.store, backs_up=False)) as database:
        store, clock = Store(database), PoolClock(database)
        continuity = Continuity(staged, store)
        marks = [
            continuity.position,
            *(HighWaterFile(x).mark for x in (home.high_water, home.node_high_water)),
        ]
        marks.append(_position_of(home.store))
        generation, job, ticket = map(max, zip(*map(msgspec.structs.astuple, marks), strict=True))
        age = int(min(max(0.0, time.time() - manifest.made_at), 1e9))
        continuity.begin_generation(HighWater(generation, job + FAR_AHEAD + _IDS_A_SECOND * age, ticket))
        continuity.file.close()
        revoked = MemberRegistry(database, clock).revoke_invitations()
        names = {node.info.id: node.info.name for node in store.nodes()}
        members = database.sql.execute("SELECT node FROM members WHERE removed_at IS NULL")
        return {
            "held": [str(job.id) for job in store.open_jobs()],
            "next_job": str(continuity.position.job + 1),
            "nodes": sorted(names.get(node, node) for (node,) in members),
            "tokens": [token._asdict() for token in Tokens(database, clock).of(None)],
            "invitations_revoked": revoked,
        }


def _position_of(path: str) -> HighWater:
    """Return how far the store that is being replaced had got, if it can still tell."""
    with contextlib.suppress(sqlite3.Error, ValueError, TypeError), archive.read_only(path) as sql:
        meta = dict(sql.execute("SELECT key, value FROM meta"))
        return HighWater(*(int(meta.get(key, 0)) for key in ("generation", "last_job", "last_ticket")))
    return HighWater()


def _keep_earlier(home: Home, staged: Home) -> str | None:
    """Move away all that the backup replaces, and return where to."""
    paths = [home.store + suffix for suffix in _STORE_SUFFIXES]
    paths += [home.authority] * os.path.exists(staged.authority)
    if not (paths := list(filter(os.path.lexists, paths))):
        return None
    kept = tempfile.mkdtemp(prefix=f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-", dir=home.path)
    for path in paths:
        os.rename(path, os.path.join(kept, os.path.basename(path)))
    for path in filter(os.path.exists, (home.node_id, home.daemon_options)):
        shutil.copy(path, kept)
    return kept


def _put_in_place(home: Home, staged: Home, manifest: Manifest) -> str | None:
    """Move the staged files into the home, the store last. Return where the config was put, if anywhere."""
    same_host = manifest.host == home.hostname
    flags = {key: value for key, value in manifest.flags.items() if same_host or key in ("config", "listen")}
    config = _restore_config(home, Path(staged.path, archive.CONFIG), flags)
    write_json(home.daemon_options, {"flags": flags, "foreground": False, "listen": manifest.listen})
    write_json(home.controller_record, {"state": "down"} | ({"slurm": {}} if manifest.slurm else {}))
    if same_host and manifest.node:
        write_file(home.node_id, manifest.node.encode())
    if manifest.shared:
        write_file(home.shared_mark, b"")
    else:
        remove_file(home.shared_mark)
    if os.path.exists(staged.authority):
        os.rename(staged.authority, home.authority)
    os.rename(staged.store, home.store)
    write_file(home.high_water, Path(staged.high_water).read_bytes(), lasting=True)
    return config


def _restore_config(home: Home, staged: Path, flags: dict[str, Any]) -> str | None:
    """Put the config back, unless this machine still has one in that place."""
    path = flags.get("config") or default_config_path(os.environ)
    if os.path.exists(path) or not staged.exists():
        return None
    if flags.get("config"):
        path = flags["config"] = os.path.join(home.path, archive.CONFIG)
        if os.path.exists(path):
            return None
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_file(path, staged.read_bytes())
    return path
