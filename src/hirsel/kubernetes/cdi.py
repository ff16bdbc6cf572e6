"""This module sees to it that a CDI file lists each MIG instance before a pod is given its name.

A container runtime refuses a name that no file lists, and the node's files are older than Hirsel's instances.
Only NVIDIA's toolkit knows what a container needs of the driver, so it writes the file.
"""

from __future__ import annotations

import os
import subprocess
import time
from functools import lru_cache
from pathlib import Path

import yaml
from msgspec.structs import replace

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.kubernetes.slots import Slice, Slot
from hirsel.model.text import printable

_VENDOR, _CLASS = "hirsel", "mig"
OWN_KIND = f"{_VENDOR}/{_CLASS}"
"""The plugin's file has a kind of its own, since a runtime drops a name that two files in a folder list."""
_TIMEOUT = 60.0
_RETRY_INTERVAL = 30.0


class CdiFiles:
    """This class reads the node's CDI files, and keeps the plugin's own up to date."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._folders = [Path(folder) for folder in settings.cdi_dirs]
        self._kinds = OWN_KIND, settings.nodes_cdi_kind
        self._tried: set[str] = set()
        self._retry_at = 0.0
        self._failure = ""

    def described(self, slots: list[Slot]) -> list[Slot]:
        """Return the slots with the kind that lists each instance, or with the reason why none does."""
        uuids = {
            each.uuid for slot in slots if not slot.problem for each in slot.slices if _needs_a_file(each)
        }
        if not uuids:
            return slots
        listed = self._listed()
        lacking = {uuid for uuid in uuids if (OWN_KIND, uuid) not in listed}
        if lacking - self._tried or (lacking and time.monotonic() >= self._retry_at):
            self._failure = self._generate() or "nvidia-ctk does not list it"
            listed = self._listed()
            self._tried = {uuid for uuid in lacking if (OWN_KIND, uuid) not in listed}
            self._retry_at = time.monotonic() + _RETRY_INTERVAL
        return [slot if slot.problem else self._described(slot, listed) for slot in slots]

    def _described(self, slot: Slot, listed: set[tuple[str, str]]) -> Slot:
        slices, unlisted = [], None
        for each in slot.slices:
            if _needs_a_file(each):
                each = replace(
                    each, cdi_kind=next((k for k in self._kinds if (k, each.uuid) in listed), None)
                )
                if each.cdi_kind is None:
                    unlisted = (
                        f"no CDI file in {' or '.join(map(str, self._folders))} lists {each.uuid}, and the "
                        f"plugin cannot write one ({self._failure}); "
                        f"on the node, run `{' '.join(self._command())}`"
                    )
            slices.append(each)
        return replace(slot, slices=tuple(slices), unlisted=unlisted)

    def _listed(self) -> set[tuple[str, str]]:
        found: set[tuple[str, str]] = set()
        for path in (
            path for folder in self._folders for end in ("json", "yaml") for path in folder.glob(f"*.{end}")
        ):
            try:
                found |= _devices_in(path.read_bytes())
            except OSError:
                continue
        return found

    def _command(self) -> list[str]:
        output = os.path.join(self._folders[-1], f"{_VENDOR}-{_CLASS}.json")
        naming = f"--vendor={_VENDOR}", f"--class={_CLASS}", "--device-name-strategy=uuid"
        return ["nvidia-ctk", "cdi", "generate", *naming, f"--output={output}"]

    def _generate(self) -> str | None:
        """Have the toolkit describe the node's devices as they are now, and return why it could not."""
        try:
            done = subprocess.run(
                self._command(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
            )
        except subprocess.TimeoutExpired:
            return f"nvidia-ctk did not end within {_TIMEOUT:g} s"
        except OSError as error:
            return f"nvidia-ctk cannot be run: {error.strerror}"
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return printable(f"nvidia-ctk failed: {said}") if done.returncode else None


def _needs_a_file(each: Slice) -> bool:
    return each.kind == "mig" and each.binding is None


@lru_cache(maxsize=64)
def _devices_in(text: bytes) -> frozenset[tuple[str, str]]:
    """Return the kind and name of each device in a CDI file. A broken file has none, as for a runtime."""
    try:
        spec = yaml.safe_load(text)
        return frozenset((spec["kind"], device["name"]) for device in spec["devices"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError):
        return frozenset()
