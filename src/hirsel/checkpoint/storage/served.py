"""This module reaches a folder's copies on a pool's nodes where the run has no rank. Agents serve them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from typing import Any

from hirsel.checkpoint.errors import CheckpointError, some, warn
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage.lock import Owner, in_use
from hirsel.checkpoint.storage.sources import Source
from hirsel.client.line import Line
from hirsel.model.checkpoint_keys import FRESH
from hirsel.model.errors import HirselError, Unavailable
from hirsel.model.limits import MAX_SHARD_READ

_RETRY_TIMEOUT = 120.0
"""This allows time for a controller or an agent to be restarted."""


class Access:
    """This calls the pool's checkpoint routes with the attempt's key."""

    def __init__(self, word: str, within: str) -> None:
        self._ticket, key, home = word.split(":", 2)
        self._line, self._fields = Line(home), {"key": key, "within": within}
        self.is_fresh = key.startswith(FRESH)

    def ask(self, route: str, retry_for: float, **fields: Any) -> Any:
        path, deadline = f"/v1/attempts/{self._ticket}/checkpoints{route}", time.monotonic() + retry_for
        while True:
            try:
                return self._line.request("POST", path, self._fields | fields, 2 * _RETRY_TIMEOUT)
            except HirselError as error:
                if not isinstance(error, Unavailable) or time.monotonic() >= deadline:
                    raise OSError(errno.EIO, str(error)) from None
            time.sleep(0.5)


class Served:
    """This source is one node's copy. It is listed once, since no rank of this run writes there."""

    def __init__(self, access: Access, node: dict[str, Any]) -> None:
        self.name = f"node {node['name']}"
        self._access, self._node, self._problem = access, node["id"], node["problem"]
        self._files: dict[str, int] = node["files"]

    def files(self) -> dict[str, int]:
        if self._problem:
            raise OSError(errno.EIO, self._problem)
        return self._files

    def read(self, file: str, offset: int, into: memoryview) -> None:
        if self._problem:
            raise OSError(errno.EIO, self._problem)
        for first in range(0, len(into), MAX_SHARD_READ):
            part = into[first : first + MAX_SHARD_READ]
            began = time.monotonic()
            try:
                part[:] = self._access.ask(
                    "/read", _RETRY_TIMEOUT, node=self._node, name=file, offset=offset + first, size=len(part)
                )
            except OSError as error:
                if time.monotonic() - began >= _RETRY_TIMEOUT:  # else every block would wait as long again
                    self._problem = error.strerror
                raise

    def remove(self, generation: str) -> None:
        rest = {file: size for file, size in self._files.items() if not file.startswith(f"{generation}/")}
        if len(rest) < len(self._files):
            self._access.ask("/remove", 0, node=self._node, name=generation)
            self._files = rest


def further_sources(channel: Channel, path: str, run: str = "") -> list[Source]:
    """Return the other nodes' copies, the same on every rank.

    Rank 0 removes their old checkpoints, and any rank reads from them.
    """
    access, nodes = access_for(path), []
    with channel.together("asking the pool which nodes hold checkpoints"):
        if access and not access.is_fresh and channel.rank == 0:
            try:
                nodes = access.ask("", channel.timeout, name=run)["nodes"]
            except OSError as error:
                raise CheckpointError(f"cannot ask the pool for checkpoints: {error.strerror}") from None
            for node in nodes if run else ():
                for rival in filter(None, map(Owner.here().rival, node["runs"])):
                    raise in_use(path, rival)
            if away := [node["name"] for node in nodes if node["problem"] and not node["needed"]]:
                warn(f"no answer from {some(away)}, so any checkpoint that is only there is not seen")
            nodes = [node for node in nodes if node["needed"] or not node["problem"]]
    heard = channel.first(
        "sharing the nodes that hold checkpoints", json.dumps(nodes).encode() if nodes else None
    )
    with channel.together("reaching the pool"):
        if heard and not access:
            raise CheckpointError(
                "this rank's folder is not within its HIRSEL_CHECKPOINT_DIR, as rank 0's is"
            )
    return [Served(access, node) for node in json.loads(heard[1])] if heard and access else []


def access_for(path: str) -> Access | None:
    """Return the way to the pool, if the folder is within that of a job in a pool of several nodes."""
    word, folder = os.environ.get("HIRSEL_CHECKPOINT_ACCESS"), os.environ.get("HIRSEL_CHECKPOINT_DIR")
    if word and folder:
        within = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
        if within.split("/")[0] != "..":
            with contextlib.suppress(ValueError):
                return Access(word, within)
    return None
