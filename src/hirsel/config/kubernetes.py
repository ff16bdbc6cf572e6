"""The device plugin's settings, from `[kubernetes]` in the config and the flags of `kube-plugin`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_LOANS
from hirsel.model.options import check_names, parse_flag, parse_text
from hirsel.model.text import quoted
from hirsel.model.units import GIB, MIB, parse_integer, parse_size

KEYS = ("offer", "names", "memory_unit", "cdi", "torch_cap", "plugin_dir", "pod_resources")


@dataclass(frozen=True)
class KubernetesSettings:
    offer: dict[str, int | None] = field(default_factory=dict)
    """How many of each offering; `None` is all that can be had."""
    names: dict[str, str] = field(default_factory=dict)
    memory_unit: int = GIB
    cdi: bool = False
    torch_cap: bool = False
    plugin_dir: str = "/var/lib/kubelet/device-plugins"
    pod_resources: str = "/var/lib/kubelet/pod-resources/kubelet.sock"


def parse_kubernetes(table: Mapping[str, Any]) -> KubernetesSettings:
    check_names(table, KEYS)
    unit = parse_size(str(table.get("memory_unit", "1GiB")), "memory_unit")
    if unit < MIB or unit % MIB:
        raise BadRequest(f"memory_unit {quoted(table['memory_unit'])} must be a whole number of MiB")
    folder = os.path.abspath(_path(table.get("plugin_dir", KubernetesSettings.plugin_dir), "plugin_dir"))
    beside = os.path.join(os.path.dirname(folder), "pod-resources", "kubelet.sock")
    return KubernetesSettings(
        offer={name: _count(name, count) for name, count in _pairs(table, "offer").items()},
        names={
            name: parse_text(text, f"the name of {name}") for name, text in _pairs(table, "names").items()
        },
        memory_unit=unit,
        cdi=parse_flag(table, "cdi"),
        torch_cap=parse_flag(table, "torch_cap"),
        plugin_dir=folder,
        pod_resources=os.path.abspath(_path(table.get("pod_resources", beside), "pod_resources")),
    )


def as_table(words: Sequence[str], flag: str, example: str) -> dict[str, str]:
    """From flags such as `--offer gpu=2`."""
    table: dict[str, str] = {}
    for word in words:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals):
            raise BadRequest(f"{flag} {quoted(word)} must be written like {example}")
        if table.setdefault(name, value) != value:
            raise BadRequest(f"{flag} names {quoted(name)} twice")
    return table


def _pairs(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    given = table.get(key, {})
    if not isinstance(given, dict):
        raise BadRequest(f"{key} must be a table, as in {key} = {{ gpu = ... }}")
    pairs: dict[str, Any] = {}
    for name, value in given.items():
        # Without quotes, TOML takes the dot in `1g.10gb` for a table.
        while isinstance(value, dict) and len(value) == 1:
            ((inner, value),) = value.items()
            name = f"{name}.{inner}"
        if isinstance(value, dict):
            raise BadRequest(f'{key}: a name with a dot needs double quotes, as in "1g.10gb"')
        if name.lower() in pairs:
            raise BadRequest(f"{key} names {quoted(name)} twice")
        pairs[name.lower()] = value
    return pairs


def _count(name: str, count: object) -> int | None:
    if str(count).strip().lower() == "all":
        return None
    return parse_integer(count, f"the count of {quoted(name)}", 0, MAX_LOANS)


def _path(value: object, what: str) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise BadRequest(f"{what} {quoted(value)} must be a path")
    return os.path.expanduser(value)
