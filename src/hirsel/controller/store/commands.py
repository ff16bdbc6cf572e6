"""This module finds the checkpoint folders that stored jobs resume from, which pruning must keep."""

from __future__ import annotations

import contextlib
import os

import msgspec

from hirsel.controller.store.database import Database
from hirsel.model.jobs.spec import Command


def resumed_folders(database: Database) -> dict[str, int]:
    """Return the name of each default checkpoint folder that a later job resumes from, with that job."""
    query = "SELECT job, CAST(record AS BLOB) FROM commands WHERE instr(CAST(record AS BLOB), ?)"
    folders = {}
    for job, record in database.sql.execute(query, (b"resume_from",)):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            command = msgspec.msgpack.decode(record, type=Command)
            if command.resume_from and command.checkpoint_dir:
                folders[os.fsdecode(command.checkpoint_dir).partition("/")[0]] = job
    return folders
