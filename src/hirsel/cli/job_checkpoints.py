"""This module finds the copies of a job's checkpoint folder, here and on the pool's nodes."""

from __future__ import annotations

import contextlib
import errno
from typing import Any

from hirsel.checkpoint.storage.sources import Folder, Source
from hirsel.cli.job_names import find_job
from hirsel.cli.options import the_pool
from hirsel.cli.printing import say
from hirsel.client.jobs import path_of
from hirsel.client.line import Line
from hirsel.model.errors import HirselError, Unavailable
from hirsel.model.limits import MAX_SHARD_READ


class NodeFolder:
    """This source is one node's copy, which is read through the controller and never changed."""

    def __init__(self, line: Line, job: str, node: dict[str, Any]) -> None:
        self.name = f"node {node['name']}"
        self._line, self._path, self._node = line, path_of(job) + "/checkpoints", node
        self._listed = False

    def files(self) -> dict[str, int]:
        """List afresh after the first time, so that what a live run has deleted does not seem damaged."""
        listings = self._line.request("GET", self._path)["nodes"] if self._listed else [self._node]
        self._listed = True
        return next((dict(each["files"]) for each in listings if each["id"] == self._node["id"]), {})

    def read(self, file: str, offset: int, into: memoryview) -> None:
        for first in range(0, len(into), MAX_SHARD_READ):
            part = into[first : first + MAX_SHARD_READ]
            fields = {"node": self._node["id"], "name": file, "offset": offset + first, "size": len(part)}
            try:
                part[:] = self._line.request("GET", self._path + "/read", fields)
            except Unavailable:  # which says nothing of the checkpoint
                raise
            except HirselError as error:
                raise OSError(errno.EIO, str(error)) from None

    def remove(self, generation: str) -> None:
        raise OSError(errno.EROFS, "it is only being inspected")


def sources_of(word: str) -> list[Source]:
    """Return each disk's copy. One that this machine can open is read directly."""
    pool = the_pool()
    job = find_job(pool, word).id
    nodes = pool.request("GET", path_of(job) + "/checkpoints")["nodes"]
    local, here = Folder(pool.job(job).show()["checkpoint_dir"]), dict[str, int]()
    with contextlib.suppress(OSError):
        here = local.files()
    sources: list[Source] = [local] if here else []
    for node in nodes:
        if node["files"] and not (node["same_path"] and node["files"] == here):
            sources.append(NodeFolder(pool.line, job, node))
    problems = [f"the copy on node {x['name']} cannot be read: {x['problem']}" for x in nodes if x["problem"]]
    if problems and not sources:
        raise Unavailable("\n".join(problems))
    for problem in problems:
        say(problem)
    return sources
