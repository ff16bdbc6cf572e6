"""A backup is a zip file with the store, the certificate authority, and how the pool was started."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import msgspec

import hirsel
from hirsel.controller.store.backup_folder import BackupFolder, Kind
from hirsel.home.files import read_json
from hirsel.home.layout import Home, default_config_path
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.model.units import MIB, format_size
from hirsel.slurm.record import is_slurms

FORMAT = 1
MANIFEST, STORE, CONFIG = "manifest.json", "pool.db", "config.toml"
AUTHORITY = tuple(f"authority/{x}" for x in ("authority.key", "controller.pem", "owner.pem", "authority.crt"))
_ABANDONED_AFTER = 3600.0


class Manifest(msgspec.Struct, kw_only=True):
    """What a backup says of itself, and of the controller's machine."""

    format: int
    version: str = ""
    made_at: float = 0.0
    host: str = ""
    node: str | None = None
    flags: dict[str, Any] = {}
    listen: str | None = None
    shared: bool = False
    slurm: bool = False


def read_only(path: str) -> contextlib.closing[sqlite3.Connection]:
    """Open a store beside its controller. Only SQLite may open the file, or the process loses its locks."""
    return contextlib.closing(sqlite3.connect(Path(path).as_uri() + "?mode=ro", uri=True))


def back_up(home: Home, kind: Kind, keep: int, source: sqlite3.Connection | None = None) -> str:
    """Add a backup to the home's own, keep the last `keep` of its kind, and return its path."""
    folder = BackupFolder(home.backups)
    try:
        _check_room(home)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder.path, 0o700)
        _clear_abandoned(folder.path)
    except OSError as error:
        raise StoreFailed(f"cannot make a backup in {folder.path}: {error.strerror}") from None
    write_backup(home, path := folder.next_path(kind), source)
    folder.keep_only(kind, keep)
    return path


def write_backup(home: Home, path: str, source: sqlite3.Connection | None = None) -> None:
    """Write a backup that is whole or absent. In WAL mode it holds up no commit."""
    parent = os.path.dirname(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=parent) as scratch:
            copy, partial = os.path.join(scratch, STORE), os.path.join(scratch, "backup.zip")
            with contextlib.nullcontext(source) if source else read_only(home.store) as sql:
                if source is None:
                    sql.execute("PRAGMA synchronous = OFF")  # only the archive need last
                    sql.execute("PRAGMA cache_size = -256")  # each page is read once; the size is in KiB
                sql.execute("VACUUM INTO ?", (copy,))
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                with zipfile.ZipFile(
                    file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
                ) as archive:
                    _fill(archive, home, copy)
                file.flush()
                os.unlink(copy)  # first, or the flush would write it out too
                os.fsync(file.fileno())
            os.replace(partial, path)
    except OSError as error:
        raise StoreFailed(f"cannot make a backup in {parent}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise StoreFailed(f"cannot back up the store {home.store}: {error}") from None


def _fill(archive: zipfile.ZipFile, home: Home, store: str) -> None:
    manifest = Manifest(format=FORMAT, version=hirsel.__version__, made_at=time.time(), host=home.hostname)
    with contextlib.suppress(HirselError):  # the store is worth having without them
        options = read_json(home.daemon_options) or {}
        manifest.flags, manifest.listen = options.get("flags", {}), options.get("listen")
        manifest.slurm = is_slurms(read_json(home.controller_record) or {})
    with contextlib.suppress(FileNotFoundError):
        manifest.node = Path(home.node_id).read_text().strip()
    manifest.shared = os.path.exists(home.shared_mark)
    archive.writestr(MANIFEST, msgspec.json.encode(manifest))
    with open(store, "rb") as source, archive.open(STORE, "w", force_zip64=True) as target:
        shutil.copyfileobj(source, target, MIB)  # in large pieces, so that the thread seldom needs the GIL
    files = {name: os.path.join(home.path, name) for name in AUTHORITY}
    files[CONFIG] = manifest.flags.get("config") or default_config_path(os.environ)
    for name, path in files.items():
        if os.path.isfile(path):
            archive.write(path, name)


def _check_room(home: Home) -> None:
    """Refuse a backup that would fill the disk under the pool."""
    stats, needed = os.statvfs(home.path), 16 * MIB
    with contextlib.suppress(FileNotFoundError):
        needed += 2 * os.path.getsize(home.store)
    if (free := stats.f_bavail * stats.f_frsize) < needed:
        raise StoreFailed(
            f"a backup needs {format_size(needed)} on the disk of {home.path}, which has {format_size(free)}"
        )


def _clear_abandoned(folder: str) -> None:
    for path in glob.glob(glob.escape(folder) + "/.backup-*"):
        if abs(time.time() - os.path.getmtime(path)) > _ABANDONED_AFTER:
            shutil.rmtree(path, ignore_errors=True)
