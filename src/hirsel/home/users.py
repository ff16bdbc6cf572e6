"""This module looks up the users of a shared pool on one node, and makes a folder for each.

Root makes a user's folder and gives it to them. It never opens anything inside.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from typing import NamedTuple

from hirsel.home.layout import SHARED_SOCKET, Home
from hirsel.home.prepare import node_id
from hirsel.model.errors import HirselError
from hirsel.model.text import quoted

USERS_FOLDER = "/var/lib/hirsel-users"
NO_GROUP = 65534
_KEPT = re.compile(r"PATH|TMPDIR|LANG|LC_\w+|TZ|LD_LIBRARY_PATH|(PRTE|PMIX)_\w+")


class Account(NamedTuple):
    """This is a Unix user's entry in the password database."""

    name: str
    uid: int
    gid: int
    home: str


def name_of(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


def own_name() -> str:
    return name_of(os.geteuid()) or str(os.geteuid())


def account_of(name: str) -> Account:
    """Return the account of a user whom this process is to act as, or raise if it may not."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        entry = None
    if entry is None or entry.pw_name != name or "/" in name or name.startswith("."):
        raise HirselError(f"the user {quoted(name)} is unknown there")
    if entry.pw_uid == 0:
        raise HirselError(f"the user {quoted(name)} is root there")
    if os.geteuid() != 0:
        raise HirselError("its agent is not root, so it runs only its owner's jobs")
    return Account(name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def owner_of_files(home: UserHome) -> Account:
    """Return the account as which a user's files are read: theirs, or once it is gone, its last ids."""
    try:
        return account_of(home.user)
    except HirselError:
        # The folder's parent is root's, so its owner is whom root gave it to.
        with contextlib.suppress(OSError):
            named = "/" not in home.user and not home.user.startswith(".") and os.geteuid() == 0
            if named and (folder := os.lstat(home.folder)).st_uid != 0:
                return Account(home.user, folder.st_uid, folder.st_gid or NO_GROUP, "/")
        raise


def become(account: Account) -> None:
    """Give up root for good, and the part of root's environment that is no one else's business."""
    os.initgroups(account.name, account.gid)
    os.setresgid(account.gid, account.gid, account.gid)
    os.setresuid(account.uid, account.uid, account.uid)
    for name in [name for name in os.environ if not _KEPT.fullmatch(name)]:
        del os.environ[name]
    os.environ.update(HOME=account.home, USER=account.name, LOGNAME=account.name)


def users_base(home: Home) -> str:
    """Return the folder that `[node] users_folder` named when this machine's daemon last started."""
    return os.readlink(home.users_link) if os.path.islink(home.users_link) else USERS_FOLDER


def users_folder(home: Home) -> str:
    return os.path.join(users_base(home), node_id(home))


def make_passable(home: Home, folder: str) -> None:
    """Make a folder of root's, within the users' folder, that anyone may pass through."""
    if folder != USERS_FOLDER and folder == users_base(home) and os.path.isdir(folder):
        return  # its mode is the administrator's choice
    if folder not in (USERS_FOLDER, users_base(home)):
        make_passable(home, os.path.dirname(folder))
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    os.chmod(folder, 0o711)


class UserHome(Home):
    """This is the home of one user's keeper. Its lock and its socket stay where only root can go."""

    def __init__(self, home: Home, user: str) -> None:
        super().__init__(home.path)
        self.user, self._home = user, home
        self.folder = os.path.join(users_folder(home), user)
        self.logs, self.checkpoints, self.progress, self.keeper_journal = (
            os.path.join(self.folder, name) for name in ("logs", "checkpoints", "progress", "keeper.journal")
        )
        self.trees = os.path.join(self.folder, "trees")
        self.images = os.path.join(self.folder, "images")
        self.savers_lock = os.path.join(self.folder, "savers.lock")
        self.keeper_lock = os.path.join(home.user_locks, user)
        self.reached_at = SHARED_SOCKET

    def socket(self, name: str) -> str:
        import hashlib

        # No longer than the names that the folder of sockets was chosen for.
        return self._home.socket(hashlib.blake2s(self.user.encode()).hexdigest()[: len(name)])

    def make(self, account: Account) -> None:
        try:
            make_passable(self._home, os.path.dirname(self.folder))
            os.makedirs(os.path.dirname(self.keeper_lock), 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.folder, 0o700)
            os.chown(self.folder, account.uid, account.gid, follow_symlinks=False)
        except OSError as error:
            raise HirselError(f"cannot make {self.folder}: {error.strerror}") from None
