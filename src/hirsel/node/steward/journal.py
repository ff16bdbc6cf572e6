"""What the steward made, and what is lent. A deed is written before it is done, so a crash leaks nothing."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from hirsel.home.files import boot_id, read_json, write_file
from hirsel.model.errors import HirselError
from hirsel.model.loans import Loan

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
    loans: list[Loan] = []
    deeds: dict[int, set[str]] = {}
    """By loan: the vGPUs that were made for it, and what was put into its guest's definition."""
    libvirt: dict[int, str] = {}
    """By loan: where its guest was found. A guest that is missing anywhere else proves nothing."""


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        saved = read_json(path) or {}
        if saved.get("format", FORMAT) != FORMAT:
            raise HirselError(f"{path} is from a newer release; upgrade Hirsel")
        try:
            self.entries = msgspec.convert(saved, Entries, str_keys=True)
        except msgspec.ValidationError:
            raise HirselError(f"{path} is damaged; restore it from a backup, or delete it") from None
        if self.entries.boot != boot_id():  # instances do not outlast a reboot
            self.entries.boot, self.entries.instances = boot_id(), []
            for loan in self.entries.loans:  # nor do vGPUs, and anyone may make the next on a function
                functions = {f"make {lease.device}" for lease in loan.leases if lease.bus == "pci"}
                self.entries.deeds.get(loan.id, set()).difference_update(functions)
        self._saved = self._encoded()

    @property
    def unsaved(self) -> bool:
        return self._encoded() != self._saved

    def save(self) -> None:
        if (data := self._encoded()) != self._saved:
            write_file(self._path, data, lasting=True)
            self._saved = data

    def _encoded(self) -> bytes:
        return msgspec.json.encode(self.entries)
