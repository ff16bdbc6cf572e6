"""These are the library's errors. Unless one says otherwise, every rank raises the same error."""

from __future__ import annotations

import logging
import signal

from hirsel.model.errors import HirselError

_log = logging.getLogger("hirsel.checkpoint")


class CheckpointError(HirselError):
    """A checkpoint could not be saved or resumed."""


class Unstorable(CheckpointError, ValueError):
    """The state holds a value that cannot be saved."""


class Mismatch(CheckpointError, ValueError):
    """The checkpoint does not fit the state. The state is unchanged."""


class Damaged(CheckpointError):
    """One checkpoint cannot be read. A resume goes on to the next."""


class NoUsableCheckpoint(CheckpointError):
    """Checkpoints exist, or may exist, and none can be read. The state is unchanged."""


class NewerFormat(CheckpointError):
    """A later release of Hirsel wrote the checkpoint."""


class FolderInUse(CheckpointError):
    """Another live run holds the folder."""


class Superseded(CheckpointError):
    """A later attempt has taken over the folder."""


class SaveFailed(CheckpointError):
    """Saves keep failing. The earlier checkpoints are intact."""


class RankLost(CheckpointError):
    """A rank died, left or missed the deadline. Each rank that notices raises this."""


class Stopped(SystemExit):
    """This ends the program after SIGTERM, with the status that the signal itself would have given."""

    def __init__(self, step: int, saved: bool) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.step, self.saved = step, saved


def warn(text: str) -> None:
    """Log a warning. It goes to standard error, unless the program has set up `logging`."""
    _log.warning("hirsel: %s", text)


def note(text: str) -> None:
    _log.info("hirsel: %s", text)


def cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) if isinstance(error, HirselError) else f"{type(error).__name__}: {error}"


def some(words: list[str], most: int = 5) -> str:
    """Join the first few words, as in `a, b, c and 7 more`."""
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")
