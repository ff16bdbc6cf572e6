"""The shelf as the plugin's threads share it: under one lock, and on disk before anyone is answered."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from hirsel.home.files import boot_id, read_json, write_file
from hirsel.kubernetes.resources import Resource
from hirsel.kubernetes.shelf import Saved, Shelf
from hirsel.model.errors import HirselError

_UNSEEN = "its MIG instance has not been seen since the node started"


class Desk:
    def __init__(self, resources: Sequence[Resource], path: str) -> None:
        self._path, self._boot = path, boot_id()
        self._saved = _load(path)
        slots = self._saved.slots
        if self._saved.boot != self._boot:
            slots = [replace(slot, problem=_UNSEEN if slot.is_mig else None) for slot in slots]
        self.shelf = Shelf(resources, replace(self._saved, slots=slots))
        self.changed = threading.Condition()
        """Hold it to read the shelf, and wait on it for news."""

    @contextlib.contextmanager
    def changing(self) -> Iterator[Shelf]:
        with self.changed:
            try:
                yield self.shelf
            finally:
                self.changed.notify_all()
            now = Saved(
                boot=self._boot,
                slots=list(self.shelf.slots.values()),
                given=set(self.shelf.given),
                replies=dict(self.shelf.replies),
            )
            if now != self._saved:
                write_file(self._path, msgspec.json.encode(now), lasting=True)
                self._saved = now


def _load(path: str) -> Saved:
    fields = read_json(path) or {}
    if fields.get("format", 1) != Saved().format:
        raise HirselError(f"{path} is from a newer release; upgrade Hirsel")
    try:
        return msgspec.convert(fields, Saved)
    except msgspec.ValidationError:
        raise HirselError(f"{path} is damaged; delete it, and it is made again from the pool") from None
