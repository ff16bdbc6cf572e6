"""These records say what holds the space on a disk that has run short, and put that in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hirsel.model.units import format_size

FolderKind = Literal["logs", "checkpoints"]
PRUNE_ADVICE = (
    "`hirsel prune --older-than 0` deletes every job that has ended, with its logs, and "
    "`hirsel prune --checkpoints` then deletes those jobs' default checkpoints"
)
_MOST_HOLDERS = 5


class JobFolder(Struct, frozen=True, omit_defaults=True):
    """This is the folder of one job's logs, or of its default checkpoints, on one node."""

    kind: FolderKind
    job: int
    tag: str = ""
    user: str | None = None
    """It is in this user's folder, if not in the pool's home."""
    size: int = 0
    device: int = 0


class ShortDisk(Struct, frozen=True, omit_defaults=True):
    """This is a disk that has little room left, with the largest of the jobs' folders on it."""

    path: str
    device: int
    size: int
    free: int
    problem: str | None = None
    """This is set if it is too full for anything new."""
    holders: tuple[JobFolder, ...] = ()
    users: dict[str, int] = {}
    """This holds the size of all the folders of each of the users who have the most."""
    jobs_size: int | None = None
    """This is the size of all jobs' folders, once they have been measured."""

    def with_holders(self, folders: Sequence[JobFolder]) -> ShortDisk:
        here = [folder for folder in folders if folder.device == self.device and folder.size > 0]
        users = Counter[str]()
        for folder in here:
            users.update({folder.user: folder.size} if folder.user else {})
        return ShortDisk(
            self.path,
            self.device,
            self.size,
            self.free,
            self.problem,
            tuple(sorted(here, key=lambda folder: -folder.size)[:_MOST_HOLDERS]),
            dict(users.most_common(_MOST_HOLDERS)),
            sum(folder.size for folder in here),
        )

    @property
    def other_size(self) -> int | None:
        return None if self.jobs_size is None else max(0, self.size - self.free - self.jobs_size)

    def __str__(self) -> str:
        state = self.problem or f"the disk of {self.path} is short of room: {format_size(self.free)} free"
        return state + self.holders_text()

    def holders_text(self) -> str:
        """Say what holds the space, as a clause that follows a sentence."""
        if self.jobs_size is None:
            return ""
        parts = [
            f"{format_size(each.size)} of {each.kind} of job {each.job}" + f" ({each.user})" * bool(each.user)
            for each in self.holders
        ]
        if rest := self.jobs_size - sum(each.size for each in self.holders):
            parts.append(f"{format_size(rest)} of other jobs")
        parts.append(f"{format_size(self.other_size or 0)} that are no job's logs or default checkpoints")
        users = ", ".join(f"{user} {format_size(size)}" for user, size in self.users.items())
        return f"; it holds {', '.join(parts)}" + f"; by user, {users}" * bool(users)
