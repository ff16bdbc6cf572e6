"""This module holds a run's checkpoint folder, across all of its disks."""

from __future__ import annotations

import os
import secrets

from hirsel.checkpoint.errors import CheckpointError, cause, warn
from hirsel.checkpoint.format.names import Generation
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.storage import served, sources
from hirsel.checkpoint.storage.catalog import catalog, expired
from hirsel.checkpoint.storage.disks import find_disks
from hirsel.checkpoint.storage.inventory import take_inventory
from hirsel.checkpoint.storage.lock import Lock, Owner
from hirsel.checkpoint.storage.replicas import Replicator
from hirsel.model.text import quoted_path


class Site:
    """A site is a run's locked folder on every disk.

    It numbers new checkpoints and deletes old ones. Every rank knows of the same checkpoints, and only a
    disk's leader deletes any there.
    """

    def __init__(self, channel: Channel, path: str) -> None:
        self.path, self.owner = path, Owner.here()
        run, attempt = channel.broadcast(f"{secrets.token_hex(4)} {self.owner.attempt}".encode()).split()
        self._run, self._attempt = run.decode(), int(attempt)
        self.disks = find_disks(channel, path, self._run)
        self.lock: Lock | None = None
        self._replicator: Replicator | None = None
        self.sources: list[sources.Source] = [sources.Folder(path)]
        try:
            with channel.together("locking the checkpoint folder"):
                if any(disk[0] == channel.rank for disk in self.disks):
                    self.lock = self._locked(channel.rank)
            self.sources += served.further_sources(channel, path, self._run)
            found = catalog(take_inventory(channel, self.disks, self.sources))
        except BaseException:
            self.release()
            raise
        self._managed_sources = self.sources if channel.rank == 0 else self.sources[: self.lock is not None]
        self._sequence = max((each.generation.sequence for each in found), default=0)
        self._unfinished = [each.generation for each in found if each.unfinished]
        self._known = {each.generation for each in found if not each.unfinished}
        self.damaged: set[Generation] = set()

    def _locked(self, rank: int) -> Lock:
        try:
            return Lock(self.path, self._run, rank, self.owner)
        except OSError as error:
            raise CheckpointError(f"cannot lock {quoted_path(self.path)}: {cause(error)}") from None

    def replicate(self, copies: int, keep: int) -> None:
        """Have a pool copy each new checkpoint to other nodes, if the ranks have only one disk."""
        if copies > 1 and self.lock and len(self.disks) == 1 and (access := served.access_for(self.path)):
            folder = sources.Folder(self.path)
            self._replicator = Replicator(access, folder, self._run, copies - 1, keep, self.remove)

    def finish_copies(self, timeout: float) -> None:
        if replicator := self._replicator:
            replicator.close(timeout)

    def next_generation(self, step: int) -> Generation:
        self._sequence += 1
        return Generation(self._sequence, self._attempt, self._run, step)

    def folder_of(self, generation: Generation) -> str:
        return os.path.join(self.path, generation.name)

    def remove_unfinished(self) -> None:
        """Remove what earlier runs left half written, since that may be what fills the disk."""
        while self._unfinished:
            self.remove(self._unfinished.pop())

    def rotate(self, committed: Generation, keep: int) -> None:
        self._known.add(committed)
        if self._replicator:
            self._replicator.offer(committed)
        for generation in expired(self._known, self.damaged, keep):
            self._known.remove(generation)
            if not (self._replicator and self._replicator.defers_removal(generation)):
                self.remove(generation)

    def remove(self, generation: Generation) -> None:
        for source in self._managed_sources:
            try:
                source.remove(generation.name)
            except OSError as error:
                warn(f"could not remove {generation.name} from {quoted_path(source.name)}: {cause(error)}")

    def release(self) -> None:
        self.finish_copies(0)
        if self.lock:
            self.lock.release()
