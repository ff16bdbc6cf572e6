"""The reconciler journals each change before making it, so after a crash it undoes only its own changes."""

from __future__ import annotations

import msgspec
from msgspec import Struct, field

from hirsel.home.files import boot_id
from hirsel.home.versioned import VersionedFile
from hirsel.model.external_leases import ExternalLease

FORMAT = 1


class Made(Struct, frozen=True):
    """This is a MIG instance that Hirsel made."""

    card: str
    profile: str
    start: int
    uuid: str | None = None
    """Once it is known, it tells the instance from one that someone else makes in its place."""


class Entries(Struct):
    format: int = FORMAT
    boot: str = ""
    instances: list[Made] = []
    loans: list[ExternalLease] = []
    intents: dict[int, set[str]] = field(default_factory=dict, name="deeds")
    """This holds, by lease, the vGPUs that were made for it and what was put into its guest's definition."""
    libvirt: dict[int, str] = {}
    """This says, by lease, where its guest was found. A guest missing anywhere else proves nothing."""


class Journal:
    """The journal holds the MIG instances that Hirsel made, and the node's external leases, on disk."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = VersionedFile(path, Entries, FORMAT, "restore it from a backup, or delete it")
        self.entries = self._file.found
        if self.entries.boot != boot_id():  # instances do not outlast a reboot
            self.entries.boot, self.entries.instances = boot_id(), []
            for lease in self.entries.loans:  # nor do vGPUs, and anyone may make the next on a function
                functions = {f"make {each.device}" for each in lease.leases if each.bus == "pci"}
                self.entries.intents.get(lease.id, set()).difference_update(functions)
        self._saved = msgspec.json.encode(self.entries)

    @property
    def unsaved(self) -> bool:
        """Say whether to write. A new boot alone is no reason, so a node with no leases has no file."""
        return msgspec.json.encode(self.entries) != self._saved

    def save(self) -> None:
        if self.unsaved:
            self._file.save(self.entries)
            self._saved = msgspec.json.encode(self.entries)
