"""This module shares the inventory between the plugin's threads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hirsel.home.files import boot_id
from hirsel.home.versioned import VersionedFile
from hirsel.kubernetes.inventory import FORMAT, Inventory, Saved
from hirsel.kubernetes.resources import Resource

_UNSEEN = "its MIG instance has not been seen since the node started"


class InventoryStore:
    """The store keeps the inventory under one lock, and writes it to disk before anyone is answered."""

    def __init__(self, resources: Sequence[Resource], path: str) -> None:
        self._file = VersionedFile(path, Saved, FORMAT, "delete it, and it is made again from the pool")
        self._boot, saved = boot_id(), self._file.found
        slots = saved.slots
        if saved.boot != self._boot:
            slots = [replace(slot, problem=_UNSEEN if slot.is_mig else None) for slot in slots]
        self.inventory = Inventory(resources, replace(saved, slots=slots))
        self.changed = threading.Condition()
        """Hold this to read the inventory, and wait on it for changes."""

    @contextlib.contextmanager
    def changing(self) -> Iterator[Inventory]:
        with self.changed:
            try:
                yield self.inventory
            finally:
                self.changed.notify_all()
            self._file.save(self.inventory.saved(self._boot))
