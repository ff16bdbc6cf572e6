"""This module keeps the users' records in step with the accounts and groups of the controller's machine."""

from __future__ import annotations

import asyncio
import contextlib
import difflib
import grp
import logging
import os
import pwd
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.controller.controller import Controller
from hirsel.controller.store.tokens import Tokens
from hirsel.model.errors import StoreFailed, did_you_mean
from hirsel.model.quotas import DEFAULT_USER
from hirsel.model.text import quoted
from hirsel.model.users import UserRecord
from hirsel.scheduling.state import events

logger = logging.getLogger(__name__)
_INTERVAL = 3.0


class _Account(NamedTuple):
    uid: int | None
    groups: tuple[str, ...]


def refresh(controller: Controller, users: Collection[str], new_quota: str = "") -> None:
    """Look these users up now. `new_quota` names a quota that is about to be set."""
    if (groups := _groups_with_quotas(controller, new_quota)) or controller.shared:
        _apply(controller, _look_up(users, groups))


def active_users(controller: Controller) -> set[str]:
    """Return the users who have unfinished jobs, and those whose accounts may come back."""
    state = controller.pool.state
    return {entry.job.user for entry in state.jobs.values()} | state.roster.obstacles.keys()


def refresh_at_start(controller: Controller) -> None:
    """Look up everyone with a job or a token before any node joins, and log the quotas that hold nobody."""
    bearers = {token.user for token in Tokens(controller.store.database, controller.clock).of(None)}
    users, records = active_users(controller) | bearers, []
    # An earlier release kept no records, but a user who has run here has a folder that their id owns.
    for name in users - controller.pool.state.roster.records.keys() if controller.shared else ():
        with contextlib.suppress(OSError):
            folder = os.lstat(os.path.join(controller.users_folder, name))
            records.append(UserRecord(name, folder.st_uid))
    with contextlib.suppress(StoreFailed):
        if records:
            controller.apply_and_commit(events.UsersChanged(records))
        refresh(controller, users)
    for name in controller.pool.state.quotas:
        if problem := why_unknown(name):
            logger.warning("a quota is set for %s, but %s", name, problem)


async def keep_refreshed(controller: Controller) -> None:
    """Look the active users up every few seconds, in a thread, since a directory server may be slow."""
    while True:
        await asyncio.sleep(_INTERVAL)
        if (groups := _groups_with_quotas(controller)) or controller.shared:
            found = await asyncio.to_thread(_look_up, active_users(controller), groups)
            if groups == _groups_with_quotas(controller):
                with contextlib.suppress(StoreFailed):
                    _apply(controller, found)


def why_unknown(name: str, suggest: bool = False) -> str | None:
    """Say that a user or an `@group` does not exist, if so. With `suggest`, every account is listed."""
    is_group = name.startswith("@")
    with contextlib.suppress(KeyError, ValueError):
        if name == DEFAULT_USER or (grp.getgrnam(name[1:]) if is_group else pwd.getpwnam(name)):
            return None
    known: Iterable[str] = ()
    if suggest:
        known = [each.pw_name for each in pwd.getpwall()] + [f"@{each.gr_name}" for each in grp.getgrall()]
    what = f"group {quoted(name[1:])}" if is_group else f"user {quoted(name)}"
    return f"the controller's machine has no {what}{_nearest(name, known)}"


def _nearest(name: str, known: Iterable[str]) -> str:
    """Suggest a name only if one is close, since a list of every account would not help."""
    return did_you_mean(name, close) if (close := difflib.get_close_matches(name, list(known), 1)) else ""


def _groups_with_quotas(controller: Controller, also: str = "") -> list[str]:
    return sorted({name for name in (*controller.pool.state.quotas, also) if name.startswith("@")})


def _look_up(users: Iterable[str], names: list[str]) -> dict[str, _Account]:
    groups, found = {}, {}
    for name in names:
        with contextlib.suppress(KeyError, ValueError):
            groups[name] = grp.getgrnam(name[1:])
    for user in users:
        try:
            entry = pwd.getpwnam(user)
            uid, ids = entry.pw_uid, os.getgrouplist(user, entry.pw_gid) if groups else []
        except (KeyError, ValueError):
            uid, ids = None, []
        own = (name for name, group in groups.items() if group.gr_gid in ids or user in group.gr_mem)
        found[user] = _Account(uid, tuple(own))
    return found


def _apply(controller: Controller, found: dict[str, _Account]) -> None:
    """Record what has changed. Nothing is deleted for a missing account, as its server may only be away."""
    changed, tokens = [], Tokens(controller.store.database, controller.clock)
    for name, account in found.items():
        before = controller.pool.state.roster.of(name)
        if account.uid is None and before.uid is not None:
            record = replace(before, removed=controller.shared and before.uid != os.geteuid())
        else:
            record = replace(before, uid=account.uid, groups=account.groups, removed=False)
        if controller.shared and before.uid not in (None, record.uid):  # the name is now someone else's
            for token in tokens.of(name):
                tokens.revoke(token.id)
        if record != before:
            changed.append(record)
    if changed:
        controller.apply_and_commit(events.UsersChanged(changed))
