"""This module finds monitors by entry point and builds them from their options. It touches no hardware."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from hirsel.devices.monitor import Monitor
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.text import printable, quoted

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "hirsel.monitors"


class Registry:
    """The registry knows the installed monitors. Each is imported only when it is asked for."""

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        from importlib.metadata import entry_points  # 50 ms, which a default config never pays

        return {entry.name: entry for entry in entry_points(group=GROUP)}

    def names(self) -> list[str]:
        return sorted(self._entries)

    def load(self, name: str) -> type[Monitor]:
        if name not in self._entries:
            raise BadRequest(f"there is no monitor {quoted(name)}{did_you_mean(name, self.names())}")
        entry = self._entries[name]
        try:
            loaded = entry.load()
        except Exception as error:
            raise BadRequest(f"monitor {quoted(name)} cannot be loaded: {described(error)}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, Monitor)):
            raise BadRequest(f"monitor {quoted(name)} names {entry.value}, which is not a Monitor class")
        return loaded

    def build(self, name: str, table: Mapping[str, Any], seed: str) -> Monitor:
        kind = self.load(name)
        options = _options_of(name, kind.options_type, table)
        try:
            return kind(options, seed)
        except BadRequest:
            raise
        except Exception as error:
            raise BadRequest(f"monitor {quoted(name)} cannot be set up: {described(error)}") from error


def check_settings(settings: DeviceSettings) -> None:
    """Raise `BadRequest` for an unknown monitor, or for options that a monitor refuses."""
    registry = Registry()
    for name in dict.fromkeys([*(settings.monitors or ()), *settings.options]):
        registry.build(name, settings.options.get(name, {}), seed="")


def described(error: BaseException) -> str:
    """Return a plugin's exception as one line."""
    return printable(f"{type(error).__name__}: {error}"[:300])


def _options_of(name: str, options_type: type[msgspec.Struct], table: Mapping[str, Any]) -> msgspec.Struct:
    section = f"[monitors.{name}]"
    known = options_type.__struct_encode_fields__
    for key in table:
        if key not in known:
            hint = did_you_mean(key, known) or "; it takes none"
            raise BadRequest(f"{section} has no option {quoted(key)}{hint}")
    try:
        return msgspec.convert(table, options_type)
    except msgspec.ValidationError as error:
        what, _, where = str(error).replace("`", "").partition(" - at $.")
        place = f"{section} {where}".strip()
        raise BadRequest(printable(f"{place} is wrong: {what[:1].lower()}{what[1:]}")) from None
