"""This module serves this node's checkpoints to a job that runs elsewhere, and takes that job's copies."""

from __future__ import annotations

import glob
import os

from hirsel.checkpoint.errors import cause
from hirsel.checkpoint.format.names import PRIVATE
from hirsel.checkpoint.storage.lock import live_runs
from hirsel.checkpoint.storage.sources import Folder
from hirsel.model.messages import AskShards, Shards


def serve(checkpoints: str, order: AskShards) -> Shards:
    """List, read, write or remove checkpoints.

    `checkpoints` is where the home keeps the folders that have no path of their own.
    """
    folder = Folder(os.path.join(checkpoints, os.fsdecode(order.folder)))
    try:
        if order.act == "list":
            own_lock = glob.escape(os.path.join(folder.path, PRIVATE, f"{order.name}-")) + "*.lock"
            # Where the run's own lock shows, one of its ranks already has this disk.
            if glob.glob(own_lock):
                return Shards(order.call, shared=True)
            return Shards(order.call, files=folder.files(), runs=live_runs(folder.path))
        if order.act in ("remove", "write"):
            if live_runs(folder.path):
                return Shards(order.call, problem="another run is using the folder there")
            if order.act == "remove":
                folder.remove(order.name)
            else:
                folder.write(order.name, order.offset, order.data, order.last)
            return Shards(order.call)
        folder.read(order.name, order.offset, memoryview(data := bytearray(order.size)))
        return Shards(order.call, data=bytes(data))
    except OSError as error:
        return Shards(order.call, problem=cause(error))
