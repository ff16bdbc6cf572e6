"""What the steward made, and what is lent. A deed is written before it is done, so a crash leaks nothing."""

from __future__ import annotations

import msgspec
from msgspec import Struct, field

from hirsel.home.files import boot_id
from hirsel.home.versioned import VersionedFile
from hirsel.model.external_leases import ExternalLease

FORMAT = 1


class Made(Struct, frozen=True):
    """A MIG instance that Hirsel made."""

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
    """By loan: the vGPUs that were made for it, and what was put into its guest's definition."""
    libvirt: dict[int, str] = {}
    """By loan: where its guest was found. A guest that is missing anywhere else proves nothing."""


class Journal:
    def __init__(self, path: str) -> None:
        self._file = VersionedFile(path, Entries, FORMAT, "restore it from a backup, or delete it")
        self.entries = self._file.found
        if self.entries.boot != boot_id():  # instances do not outlast a reboot
            self.entries.boot, self.entries.instances = boot_id(), []
            for loan in self.entries.loans:  # nor do vGPUs, and anyone may make the next on a function
                functions = {f"make {lease.device}" for lease in loan.leases if lease.bus == "pci"}
                self.entries.intents.get(loan.id, set()).difference_update(functions)
        self._saved = msgspec.json.encode(self.entries)

    @property
    def unsaved(self) -> bool:
        """A new boot alone is no reason to write, so a node that lends nothing has no file."""
        return msgspec.json.encode(self.entries) != self._saved

    def save(self) -> None:
        if self.unsaved:
            self._file.save(self.entries)
            self._saved = msgspec.json.encode(self.entries)
