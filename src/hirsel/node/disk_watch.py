"""This module watches every disk that a node's logs and default checkpoints go to."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from hirsel.home.disk_use import short_disk
from hirsel.home.layout import Home
from hirsel.home.users import users_folder
from hirsel.model import messages as m
from hirsel.model.disk_use import JobFolder, ShortDisk
from hirsel.node.files.requests import Files

_BRIEF_WAIT = 0.5
"""A reading waits this long for the disks, and then goes out with what is known."""
_STALLED_AFTER = 30.0
_MEASURE_INTERVAL = 10.0
_MOST_CUTS = 50


class DiskWatch:
    """The watch says which disks are short and what holds them, and cuts the largest logs of any user there.

    All of that is done in threads and helpers, so a disk that hangs holds up no reading.
    """

    def __init__(self, home: Home, files: Files) -> None:
        self.short: tuple[ShortDisk, ...] = ()
        self.problem: str | None = None
        """This says why the node can take no job."""
        self._home, self._files = home, files
        self._looking: asyncio.Task[tuple[list[ShortDisk], str | None]] | None = None
        self._asked_at = self._measure_at = 0.0
        self._measuring: asyncio.Task[None] | None = None
        self._folders: list[JobFolder] | None = None

    async def refresh(self) -> None:
        if self._looking is None:
            self._looking, self._asked_at = (
                asyncio.create_task(asyncio.to_thread(self._look)),
                time.monotonic(),
            )
        await asyncio.wait([looking := self._looking], timeout=_BRIEF_WAIT)
        if not looking.done():
            if time.monotonic() - self._asked_at > _STALLED_AFTER:
                self.problem = "a disk of its logs or checkpoints does not answer"
            return
        self._looking = None
        disks, unwritable = looking.result()
        if {(d.device, bool(d.problem)) for d in disks} != {(d.device, bool(d.problem)) for d in self.short}:
            self._measure_at = 0.0
        if not disks:
            self._folders = None
        elif time.monotonic() >= self._measure_at and (self._measuring is None or self._measuring.done()):
            self._measuring = asyncio.create_task(self._cut_and_measure())
            await asyncio.wait([self._measuring], timeout=_BRIEF_WAIT)
        folders = self._folders
        self.short = tuple(disk if folders is None else disk.with_holders(folders) for disk in disks)
        self.problem = next((str(disk) for disk in self.short if disk.problem), unwritable)

    def forget_sizes(self) -> None:
        self._folders, self._measure_at = None, 0.0

    def _look(self) -> tuple[list[ShortDisk], str | None]:
        with contextlib.suppress(OSError):  # someone may have deleted it to make room
            os.mkdir(self._home.logs, 0o700)
        disks: dict[int, ShortDisk] = {}
        for path, for_everyone in self._places():
            with contextlib.suppress(OSError):
                if disk := short_disk(path):
                    disks.setdefault(disk.device, disk if for_everyone else replace(disk, problem=None))
        writable = os.access(self._home.logs, os.W_OK | os.X_OK)
        return list(disks.values()), None if writable else f"{self._home.logs} cannot be written"

    def _places(self) -> Iterator[tuple[str, bool]]:
        """Yield each folder, and whether it is for everyone. One user's own disk must not close the node."""
        yield from ((self._home.logs, True), (self._home.checkpoints, True))
        if os.path.exists(self._home.shared_mark):
            with contextlib.suppress(OSError):
                yield (top := users_folder(self._home)), True
                yield from ((os.path.join(top, user), False) for user in os.listdir(top))

    async def _cut_and_measure(self) -> None:
        began = time.monotonic()
        await self._cut_largest()
        self._folders = (await self._files.list_folders(m.ListFolders(0, measure=True))).folders
        self._measure_at = time.monotonic() + max(_MEASURE_INTERVAL, 20 * (time.monotonic() - began))

    async def _cut_largest(self) -> None:
        largest = {user: await self._files.cut_logs(user, None) for user in await self._files.users()}
        for _ in range(_MOST_CUTS):
            user = max(largest, key=largest.__getitem__)
            if not largest[user]:
                return
            largest[user] = await self._files.cut_logs(user, largest[user])
