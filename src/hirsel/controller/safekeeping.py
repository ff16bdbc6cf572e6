"""This module makes the automatic backups, and stops a controller whose store is deleted or replaced."""

from __future__ import annotations

import asyncio
import logging
import os
import sqlite3
import time

from hirsel.controller.controller import Controller
from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.home.files import remove_file
from hirsel.model.errors import HirselError

logger = logging.getLogger(__name__)
_FIRST_AFTER, _LOOK_EVERY, _WATCH_EVERY = 10.0, 60.0, 1.0


class AutomaticBackups:
    """This class backs the store up when that is due, in a thread and on a connection of its own."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._backed_up = -1
        """How many rows the store had changed by the last automatic backup."""

    async def back_up_if_due(self) -> None:
        controller = self._controller
        changes = controller.store.database.sql.total_changes
        if changes == self._backed_up or not self._is_due():
            return
        from hirsel.controller.store.archive import back_up

        try:
            controller.flush()
            controller.store.database.check_in_place()
            await asyncio.to_thread(back_up, controller.home, "automatic", controller.settings.keep_backups)
            self._backed_up, controller.backup_problem = changes, None
        except HirselError as error:
            if controller.backup_problem is None:
                logger.warning("%s", error)
            controller.backup_problem = str(error)

    def _is_due(self) -> bool:
        controller = self._controller
        if not controller.settings.keep_backups or not (
            controller.last_job or len(controller.view.nodes) > 1
        ):
            return False
        backups = [
            each for each in BackupFolder(controller.home.backups).backups() if each.kind == "automatic"
        ]
        try:
            return abs(time.time() - os.path.getmtime(backups[-1].path)) >= controller.settings.backup_every
        except (IndexError, OSError):
            return True

    async def back_up_regularly(self) -> None:
        every, pause = self._controller.settings.backup_every, _FIRST_AFTER
        while True:
            await asyncio.sleep(min(pause, every))
            await self.back_up_if_due()
            pause = _LOOK_EVERY


async def watch_store(controller: Controller) -> None:
    """Return once the store's file is no longer the one that was opened."""
    while not (problem := controller.store.database.displacement()):
        await asyncio.sleep(_WATCH_EVERY)
    logger.error("stopping, because %s", problem)


def close_store(controller: Controller, home_is_intact: bool) -> None:
    """Close the store. If its file has gone, the open connection still has all of it, which is saved."""
    home, database = controller.home, controller.store.database
    rescued, lost = None, home_is_intact and not database.owns(home.store)
    if lost:
        from hirsel.controller.store.archive import back_up

        try:
            if os.path.exists(home.store):
                kept = back_up(home, "before-loss", 100, database.sql)
                logger.warning("the store that was replaced is kept in %s", kept)
            else:
                remove_file(rescued := home.store + ".rescued")
                database.sql.execute("VACUUM INTO ?", (rescued,))
        except (HirselError, sqlite3.Error) as error:
            rescued = None
            logger.error("cannot save the store: %s", error)
    database.close()
    for suffix in ("-wal", "-shm", "-journal") if lost else ():
        if rescued or database.owns(home.store + suffix):  # or it would be applied to the new file
            remove_file(home.store + suffix)
    if rescued:
        os.replace(rescued, home.store)
        logger.warning("put the deleted store back; to begin anew, delete it while the pool is down")
