"""This module names the backups in a home, and deletes the old ones."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import Literal, NamedTuple

from hirsel.home.files import remove_file

Kind = Literal["automatic", "requested", "before-migration", "before-loss"]
_NAME = re.compile(r"([0-9]{6,18})-([a-z-]+)-([0-9]{8}-[0-9]{6})\.zip")


class Backup(NamedTuple):
    number: int
    kind: str
    stamp: str
    path: str


class BackupFolder:
    """The folder numbers its backups, so that a wrong clock cannot make the newest look old."""

    def __init__(self, path: str) -> None:
        self.path = path

    def backups(self) -> list[Backup]:
        """Return them all, oldest first."""
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        except OSError:
            return []
        return sorted(Backup(int(x[1]), x[2], x[3], os.path.join(self.path, x[0])) for x in matches)

    def newest(self) -> str | None:
        return backups[-1].path if (backups := self.backups()) else None

    def advice(self) -> str:
        """Say how to replace a store that is damaged."""
        if newest := self.newest():
            return f"With the pool down, `hirsel restore {newest}` restores the newest backup."
        return f"{self.path} has no backup; restore one from elsewhere, or move the store away to start anew."

    def next_path(self, kind: Kind) -> str:
        number = max((backup.number for backup in self.backups()), default=0) + 1
        return self._path(number, kind, time.strftime("%Y%m%d-%H%M%S"))

    def keep_only(self, kind: Kind, count: int) -> None:
        for backup in [backup for backup in self.backups() if backup.kind == kind][:-count]:
            remove_file(backup.path)

    def pin_newest(self) -> None:
        """Keep the backups of a store that has lost jobs from pushing out the last one that has them."""
        for number, _, stamp, path in self.backups()[-1:]:
            with contextlib.suppress(OSError):
                os.rename(path, self._path(number, "before-loss", stamp))

    def _path(self, number: int, kind: Kind, stamp: str) -> str:
        return os.path.join(self.path, f"{number:06d}-{kind}-{stamp}.zip")
