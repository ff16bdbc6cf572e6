"""This module holds the arguments of `resumable`, and gives each of a program's trainings its own folder."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import MutableMapping
from datetime import timedelta
from typing import Any

from hirsel.checkpoint.arguments import Path, checked_count, checked_path, checked_state, checked_timeout
from hirsel.checkpoint.errors import warn
from hirsel.checkpoint.format.names import MAX_COPIES
from hirsel.checkpoint.pace import Pace

_finished_in_job_folder: Counter[str] = Counter()


class Options:
    """These are the checked arguments of one call of `resumable`.

    A second training would find the first one's last checkpoint, and do nothing. So each later training by
    one trainer, or by any trainer in the job's own folder, gets a numbered folder within the first one's.
    """

    def __init__(
        self,
        path: Path | None,
        every: str | int | timedelta | None,
        keep: int,
        state: MutableMapping[Any, Any] | None,
        copies: int,
        timeout: str | float,
    ) -> None:
        Pace(every, 0)
        self.every, self.timeout = every, checked_timeout(timeout)
        self.keep = checked_count(keep, "keep", 1, 10**9)
        self.copies = checked_count(copies, "copies", 1, MAX_COPIES)
        self.state = None if state is None else checked_state(state)
        has_folder = path is not None or os.environ.get("HIRSEL_CHECKPOINT_DIR")
        self.folder = checked_path(path) if has_folder else None
        self._finished = _finished_in_job_folder if path is None else Counter()

    @property
    def path(self) -> str:
        """Return the folder of the training that runs now, or runs next."""
        assert self.folder
        done = self._finished[self.folder]
        return os.path.join(self.folder, f"training-{done + 1}") if done else self.folder

    def count_finished(self) -> None:
        assert self.folder
        self._finished[self.folder] += 1


def warn_if_older(package: Any, oldest: tuple[int, int]) -> None:
    version = package.__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        warn(
            f"resumable() supports {package.__name__} from {oldest[0]}.{oldest[1]} on; "
            f"with {version} a resume may fail, or differ from an unbroken run"
        )
