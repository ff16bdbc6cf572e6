"""This module parses `[kubernetes]` in the config, and the flags of `kube-plugin`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import check_names, parse_flag, parse_text
from hirsel.model.limits import MAX_LOANS
from hirsel.model.text import quoted
from hirsel.model.units import GIB, MIB, parse_integer, parse_size

KEYS = (
    "offer",
    "names",
    "memory_unit",
    "cdi",
    "cdi_kind",
    "cdi_dirs",
    "torch_cap",
    "plugin_dir",
    "pod_resources",
)
_CDI_NAME = r"[A-Za-z](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_DEFAULT_CDI_KIND = "nvidia.com/gpu"
_RUNTIME_CDI_KIND = "runtime.nvidia.com/gpu"
"""NVIDIA's runtime describes devices of this kind as a container starts, so no CDI file lists them."""


@dataclass(frozen=True)
class KubernetesSettings:
    """These are the device plugin's settings."""

    offer: dict[str, int | None] = field(default_factory=dict)
    """This says how many of each offering to advertise. `None` is all that can be had."""
    names: dict[str, str] = field(default_factory=dict)
    memory_unit: int = GIB
    cdi: bool = False
    cdi_kind: str | None = None
    cdi_dirs: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")
    """The container runtime reads CDI files from these folders. The plugin writes its own into the last."""
    torch_cap: bool = False
    plugin_dir: str = "/var/lib/kubelet/device-plugins"
    pod_resources: str | None = None

    @property
    def pod_resources_socket(self) -> str:
        beside = os.path.join(os.path.dirname(self.plugin_dir), "pod-resources", "kubelet.sock")
        return self.pod_resources or beside

    @property
    def nodes_cdi_kind(self) -> str:
        """Return the kind under which the node's own CDI files list its cards."""
        return self.cdi_kind or _DEFAULT_CDI_KIND


def parse_kubernetes(table: Mapping[str, Any], base: KubernetesSettings) -> KubernetesSettings:
    """Return `base` with what the table sets. Of `names`, it replaces only those that it gives."""
    check_names(table, KEYS)
    changes: dict[str, Any] = {key: parse_flag(table, key) for key in ("cdi", "torch_cap") if key in table}
    changes |= {key: _path(table[key], key) for key in ("plugin_dir", "pod_resources") if key in table}
    if "memory_unit" in table:
        changes["memory_unit"] = _unit(table["memory_unit"])
    if "cdi_kind" in table:
        changes["cdi_kind"] = _cdi_kind(table["cdi_kind"])
    if "cdi_dirs" in table:
        if not isinstance(folders := table["cdi_dirs"], list) or not folders:
            raise BadRequest(f'cdi_dirs {quoted(folders)} must be a list of folders, as in ["/var/run/cdi"]')
        changes["cdi_dirs"] = tuple(_path(each, "cdi_dirs") for each in folders)
    if "offer" in table:
        changes["offer"] = {name: _count(name, count) for name, count in _pairs(table, "offer").items()}
    names = {name: parse_text(text, f"the name of {name}") for name, text in _pairs(table, "names").items()}
    settings = replace(base, names=base.names | names, **changes)
    if settings.cdi and settings.cdi_kind == _RUNTIME_CDI_KIND:
        raise BadRequest(
            f"cdi cannot be on with the kind {_RUNTIME_CDI_KIND}, which is in no CDI file; turn cdi off"
        )
    return settings


def _cdi_kind(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"{_CDI_NAME}/{_CDI_NAME}", value):
        raise BadRequest(
            f"cdi_kind {quoted(value)} must be a vendor and a class, as in k8s.device-plugin.nvidia.com/gpu"
        )
    return value


def _unit(value: object) -> int:
    if (unit := parse_size(str(value), "memory_unit")) < MIB or unit % MIB:
        raise BadRequest(f"memory_unit {quoted(value)} must be a whole number of MiB")
    return unit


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
    return os.path.abspath(os.path.expanduser(value))
