"""Checkpoints that survive the loss of a process, a node or a file, and resume at any rank count.

It works alone, under `mpirun`, under `torchrun` and in a pool. `docs/checkpoints.md` is the manual.
"""

from hirsel.checkpoint.checkpointer import Checkpointer, load
from hirsel.checkpoint.errors import (
    CheckpointError,
    FolderInUse,
    Mismatch,
    NewerFormat,
    NoUsableCheckpoint,
    RankLost,
    SaveFailed,
    Stopped,
    Superseded,
    Unstorable,
)
from hirsel.checkpoint.marks import PerRank, Sharded
from hirsel.checkpoint.sampler import Sampler
from hirsel.checkpoint.stats import Resumed, Stats
from hirsel.checkpoint.trainers.entry import resumable

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "FolderInUse",
    "Mismatch",
    "NewerFormat",
    "NoUsableCheckpoint",
    "PerRank",
    "RankLost",
    "Resumed",
    "Sampler",
    "SaveFailed",
    "Sharded",
    "Stats",
    "Stopped",
    "Superseded",
    "Unstorable",
    "load",
    "resumable",
]
