"""This module has the pool copy the checkpoints of a job on one node to other nodes.

The bytes go from one agent through the controller to another, so they cost the program nothing, and no save
waits for them. Where saves come faster than copies, each copy is of the newest checkpoint.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from hirsel.checkpoint.errors import cause, note, warn
from hirsel.checkpoint.format.names import MANIFEST, Generation
from hirsel.checkpoint.storage.catalog import Place, catalog, expired
from hirsel.checkpoint.storage.served import Access
from hirsel.checkpoint.storage.sources import Folder
from hirsel.model.limits import MAX_SHARD_READ

_RETRY_INTERVAL = 20.0
_RETRY_TIMEOUT = 10.0
"""This allows time for the controller to be restarted during a copy."""


class Replicator:
    """A replicator copies committed checkpoints on a thread of its own. A failure is only a warning."""

    def __init__(
        self,
        access: Access,
        folder: Folder,
        run: str,
        count: int,
        keep: int,
        remove: Callable[[Generation], None],
    ) -> None:
        self._access, self._folder, self._run = access, folder, run
        self._count, self._keep, self._remove = count, keep, remove
        self._changed = threading.Condition()
        self._wanted: Generation | None = None
        self._current: Generation | None = None
        self._expired = self._closing = self._abandoned = False
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._copy_all, name="hirsel-copy", daemon=True)
        self._thread.start()

    def offer(self, committed: Generation) -> None:
        with self._changed:
            self._wanted = committed
            self._changed.notify()

    def defers_removal(self, generation: Generation) -> bool:
        """Say whether the checkpoint is being copied. If so, it is removed once that is over."""
        with self._changed:
            self._expired |= generation == self._current
            return generation == self._current

    def close(self, timeout: float) -> None:
        """Wait for the newest checkpoint to be copied."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(0 if self._abandoned else timeout)
        self._abandoned = True

    def _copy_all(self) -> None:
        failed: Generation | None = None
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._wanted or self._closing, _RETRY_INTERVAL if failed else None
                )
                if self._closing and not self._wanted:
                    return
                self._current, self._wanted = self._wanted or failed, None
            assert self._current is not None
            failed = None if self._copy(generation := self._current) else generation
            with self._changed:
                is_expired, self._expired, self._current = self._expired, False, None
            if is_expired:
                self._remove(generation)

    def _copy(self, generation: Generation) -> bool:
        """Try each node that the pool offers, until enough have a copy. Return false to try again later."""
        tried, done, problems, is_final = list[str](), 0, list[str](), False
        while done < self._count and not self._abandoned:
            node = None
            try:
                answer = self._access.ask("/target", _RETRY_TIMEOUT, name=self._run, skip=tried)
                if not (node := answer["node"]):
                    is_final = not (problems or answer["away"])
                    break
                tried.append(node["id"])
                if not self._copy_to(node, generation):
                    break
                note(f"step {generation.step:,} has a copy on node {node['name']}")
                done += 1
            except OSError as error:
                problems.append(f"to node {node['name']}: {cause(error)}" if node else f"now: {cause(error)}")
                if not node:
                    break
        for problem in set(problems) - self._warned if done < self._count else ():
            self._warned.add(problem)
            warn(f"step {generation.step:,} is saved, but could not be copied {problem}")
        return done == self._count or is_final

    def _copy_to(self, node: dict[str, Any], generation: Generation) -> bool:
        """Copy a checkpoint to a node, and prune the older ones there. Return false if it was abandoned."""
        if node["problem"]:
            raise OSError(0, node["problem"])

        def remove(old: Generation) -> None:
            self._access.ask("/remove", _RETRY_TIMEOUT, node=node["id"], name=old.name)

        there = catalog([Place(node["name"], [], 0, node["files"], None)])
        for found in there:
            if found.unfinished:
                remove(found.generation)
        files = {
            name: size
            for name, size in self._folder.files().items()
            if name.startswith(f"{generation.name}/")
        }
        for name in sorted(files, key=lambda name: name.endswith(MANIFEST)):  # the manifest commits the copy
            for offset in range(0, files[name], MAX_SHARD_READ):
                if self._abandoned:
                    return False
                size = min(MAX_SHARD_READ, files[name] - offset)
                fields = {"name": name, "offset": offset, "size": size, "last": offset + size == files[name]}
                self._access.ask("/copy", _RETRY_TIMEOUT, node=node["id"], **fields)
        whole = {found.generation for found in there if not found.unfinished}
        for old in expired(whole | {generation}, (), self._keep):
            remove(old)
        return True
