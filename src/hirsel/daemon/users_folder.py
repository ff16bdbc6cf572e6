"""This module settles where a node keeps the logs and default checkpoints of a shared pool's users."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from hirsel.home.files import lock_holder, remove_file
from hirsel.home.layout import Home
from hirsel.home.prepare import node_id
from hirsel.home.users import USERS_FOLDER, users_base
from hirsel.model.errors import BadRequest, Conflict


def settle_users_folder(home: Home, configured: str | None) -> None:
    """Record the configured folder in the home, where keepers and helpers look it up."""
    wanted = os.path.realpath(configured) if configured else USERS_FOLDER
    if configured and os.geteuid() == 0:
        _prepare(Path(wanted, node_id(home)))
    if wanted == users_base(home):
        return
    with contextlib.suppress(FileNotFoundError):
        for user in os.listdir(home.user_locks):
            if lock_holder(os.path.join(home.user_locks, user)):
                raise Conflict(
                    f"[node] users_folder cannot change from {users_base(home)} while the keeper of {user} "
                    "runs; change it back, and change it again after `hirsel down`"
                )
    remove_file(home.users_link)
    if wanted != USERS_FOLDER:
        os.symlink(wanted, home.users_link)


def _prepare(folder: Path) -> None:
    """Make the folders that lead to this one. Root works in it, so no user may be able to replace any."""
    for each in (*reversed(folder.parents), folder):
        try:
            if not os.path.lexists(each):
                each.mkdir()
                each.chmod(0o711)
            found = each.lstat()
        except OSError as error:
            raise BadRequest(f"[node] users_folder: cannot make {each}: {error.strerror}") from None
        open_to_all = found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != 0 or open_to_all:
            raise BadRequest(f"[node] users_folder: {each} must be a folder that only root can change")
        if not found.st_mode & stat.S_IXOTH:
            raise BadRequest(f"[node] users_folder: users cannot pass through {each}; give it `chmod o+x`")
