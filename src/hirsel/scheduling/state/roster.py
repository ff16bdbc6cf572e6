"""The roster holds the users' records: their groups, and whether they may start jobs."""

from __future__ import annotations

from collections.abc import Callable

from hirsel.model.users import UserRecord
from hirsel.scheduling.state.fair_share import Group, User


class Roster:
    """Keeps each user's record, and each user counted towards the groups that the record names."""

    def __init__(self, user_named: Callable[[str], User]) -> None:
        self._user_named = user_named
        self._groups: dict[str, Group] = {}
        self.records: dict[str, UserRecord] = {}
        self.obstacles: dict[str, str] = {}
        """Why a user may start nothing, for each user who may not."""

    def of(self, user: str) -> UserRecord:
        return self.records.get(user) or UserRecord(user)

    def put(self, record: UserRecord) -> None:
        self.records[record.name] = record
        self.obstacles.pop(record.name, None)
        if record.obstacle:
            self.obstacles[record.name] = record.obstacle
        groups = tuple(self._groups.setdefault(name, Group(name)) for name in record.groups)
        self._user_named(record.name).join(groups)
