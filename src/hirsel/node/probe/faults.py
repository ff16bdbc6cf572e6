"""This module keeps the faults that no operator has cleared yet.

They outlast a restart of the agent, but not a reboot.

The file is a best effort: a full disk or damaged content never stops the probe.
"""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

import msgspec

from hirsel.devices import Fault
from hirsel.home.files import boot_id


class _Saved(msgspec.Struct):
    boot: str
    faults: list[Fault]


class FaultLog:
    """This log holds each card's first uncleared fault, in memory and in a file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._saving = threading.Lock()
        self._boot = boot_id()
        self.faults: dict[str, Fault] = {}
        """These are keyed by UUID. A change replaces the whole dict, so that another thread can save it."""
        if path:
            with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
                saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
                if saved.boot == self._boot:
                    self.faults = {fault.uuid: fault for fault in saved.faults}
        self._saved = self.faults

    @property
    def unsaved(self) -> bool:
        return self._path is not None and self._saved is not self.faults

    def add(self, fault: Fault) -> None:
        """Keep a card's first fault, which is the likeliest cause of those that follow."""
        if fault.uuid not in self.faults:
            self.faults = self.faults | {fault.uuid: fault}

    def clear(self, uuid: str) -> None:
        if uuid in self.faults:
            self.faults = {other: fault for other, fault in self.faults.items() if other != uuid}

    def save(self) -> None:
        with self._saving, contextlib.suppress(OSError):
            faults = self.faults
            if self._path is None or faults is self._saved:
                return
            if faults:
                draft = self._path.with_name(self._path.name + ".new")
                draft.write_bytes(msgspec.json.encode(_Saved(self._boot, list(faults.values()))))
                draft.replace(self._path)
            else:
                self._path.unlink(missing_ok=True)
            self._saved = faults
