"""This module parses the config file, and the flags of `up` and `join`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from msgspec import structs

from hirsel.config.defaults import check_defaults
from hirsel.config.kubernetes import KubernetesSettings, parse_kubernetes
from hirsel.config.toml_files import plain_keys, read_config
from hirsel.home.layout import default_config_path
from hirsel.model.addresses import format_address, parse_address
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.gpus.pci import pci_address
from hirsel.model.guests import parse_uuid
from hirsel.model.jobs.notify import parse_urls
from hirsel.model.jobs.options import parse_flag, parse_text
from hirsel.model.limits import MAX_OFFERINGS
from hirsel.model.offerings import Offering, parse_offering
from hirsel.model.quotas import Policy, Quota, parse_quota
from hirsel.model.text import printable, quoted
from hirsel.model.units import MIB, parse_cpus, parse_duration, parse_integer, parse_size

T = TypeVar("T", Offering, Quota)
_WORD = r"[A-Za-z0-9][-A-Za-z0-9_./]{0,127}"


@dataclass(frozen=True)
class NodeSettings:
    """These are the settings of one node, from `[node]`."""

    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    cpus: int | None = None
    mem: int | None = None
    address: str | None = None
    monitors: tuple[str, ...] | None = None
    cards: tuple[str, ...] | None = None
    keep_back: tuple[str, ...] = ()
    simulate: str | None = None
    probe_deadline: float = 10.0
    probe_every: float = 2.0
    overrun: str = "stop"
    overrun_after: float = 5.0
    mem_overrun: str = "protect"
    foreign_tolerance: int = 256 * MIB
    hand_over: tuple[str, ...] = ()
    vgpus: tuple[str, ...] = ()
    libvirt: str | None = None
    guest_grace: float = 600.0
    max_log: int | None = None
    users_folder: str | None = None


@dataclass(frozen=True)
class PoolSettings:
    """These are the controller's settings, from `[pool]`, `[offerings]` and `[quotas]`."""

    listen: str | None = None
    requeue_after: float = 300.0
    keep_for: float = 30 * 86400.0
    keep_jobs: int = 200_000
    backup_every: float = 3600.0
    keep_backups: int = 5
    dvm_idle: float = 300.0
    dvm_patience: float = 20.0
    offerings: tuple[Offering, ...] = ()
    shared: bool | None = None
    admins: tuple[str, ...] = ()
    allow_mpi: bool = False
    default_time: float | None = None
    max_time: float | None = None
    max_grace: float = 600.0
    allow_reservations: bool = False
    max_reserved_gpus: int | None = None
    max_reserved_gpu_hours: int | None = None
    max_reserved_ahead: float | None = None
    half_life: float = Policy().half_life
    idle_warn: float | None = None
    idle_end: float | None = None
    quotas: tuple[Quota, ...] = ()
    notify: tuple[str, ...] = field(default=(), repr=False)

    @property
    def policy(self) -> Policy:
        return Policy(self.half_life, self.idle_warn, self.idle_end)


@dataclass(frozen=True)
class Settings:
    """These are all the settings that a daemon starts with."""

    node: NodeSettings
    pool: PoolSettings
    devices: DeviceSettings
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)


def parse_name(value: object, what: str) -> str:
    value = str(value) if type(value) is int else value
    if not isinstance(value, str) or not re.fullmatch(_WORD, value) or "/" in value:
        raise BadRequest(
            f"{what} {quoted(value)} must be up to 128 ASCII letters, digits, dots, dashes or underscores"
        )
    return value


def _labels(value: object, what: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise BadRequest(f'{what} must be a table, as in labels = {{ room = "b12" }}')
    for key, item in value.items():
        if isinstance(item, float):  # 12.10 would become 12.1
            raise BadRequest(f"{what}: the value of {quoted(key)} must be in double quotes")
    labels = {key: str(item).lower() if isinstance(item, bool) else str(item) for key, item in value.items()}
    for word in (*labels, *labels.values()):
        if not re.fullmatch(_WORD, word):
            raise BadRequest(f"{what}: {quoted(word)} must be up to 128 ASCII letters, digits or - _ . /")
    return labels


def _words(value: object, what: str) -> tuple[str, ...]:
    items = value if isinstance(value, list) else str(value).split(",")
    if isinstance(value, bool | dict) or not all(type(item) in (str, int) for item in items):
        raise BadRequest(f'{what} must be a list, as in [0, 1] or ["nvml"]')
    return tuple(str(item).strip() for item in items)


def _one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, what: str) -> str:
        if (choice := str(value).lower()) not in choices:
            raise BadRequest(f"{what} {quoted(value)} is unknown{did_you_mean(choice, choices)}")
        return choice

    return parse


def _address(value: object, what: str) -> str:
    import ipaddress

    try:
        return str(ipaddress.ip_address(str(value)))
    except ValueError:
        raise BadRequest(f"{what} {quoted(value)} must be one of this node's IP addresses") from None


def _flag(value: object, what: str) -> bool:
    return parse_flag({what: value}, what)


def _size(value: object, what: str) -> int:
    return parse_size(str(value), what)


def _folder(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.startswith("/") or "\0" in value:
        raise BadRequest(f"{what} {quoted(value)} must be an absolute path")
    return value


def _max_log(value: object, what: str) -> int:
    if (size := _size(value, what)) < 1000:
        raise BadRequest(f"{what} {quoted(value)} is too small; the least is 1KB")
    return size


def _seconds(least: float) -> Callable[[object, str], float]:
    def parse(value: object, what: str) -> float:
        if (seconds := parse_duration(str(value), what)) < least:
            raise BadRequest(f"{what} {quoted(value)} is too short; the least is {least:g}s")
        return seconds

    return parse


_NODE: dict[str, Callable[[object, str], Any]] = {
    "name": parse_name,
    "labels": _labels,
    "cpus": parse_cpus,
    "mem": _size,
    "address": _address,
    "monitors": _words,
    "cards": _words,
    "keep_back": _words,
    "simulate": lambda value, what: ",".join(_words(value, what)),
    "probe_deadline": _seconds(0.1),
    "probe_every": _seconds(0.05),
    "overrun": _one_of("stop", "warn"),
    "mem_overrun": _one_of("protect", "stop", "warn"),
    "overrun_after": _seconds(0),
    "foreign_tolerance": _size,
    "hand_over": _words,
    "vgpus": lambda value, what: tuple(pci_address(x) or parse_uuid(x, what) for x in _words(value, what)),
    "libvirt": parse_text,
    "guest_grace": _seconds(0),
    "max_log": _max_log,
    "users_folder": _folder,
}
_POOL: dict[str, Callable[[object, str], Any]] = {
    "listen": lambda value, what: format_address(*parse_address(value, what)),
    "requeue_after": _seconds(1),
    "keep_for": _seconds(0),
    "backup_every": _seconds(1),
    "keep_backups": lambda value, what: parse_integer(value, what, 0, 10_000),
    "shared": _flag,
    "admins": _words,
    "allow_mpi": _flag,
    "notify": parse_urls,
    "default_time": _seconds(1),
    "max_time": _seconds(1),
    "max_grace": _seconds(60),
    "allow_reservations": _flag,
    "max_reserved_gpus": lambda value, what: parse_integer(value, what, 0, 10**9),
    "max_reserved_gpu_hours": lambda value, what: parse_integer(value, what, 0, 10**9),
    "max_reserved_ahead": _seconds(1),
    "half_life": _seconds(1),
    "idle_warn": _seconds(0.1),
    "idle_end": _seconds(0.1),
    "dvm_idle": _seconds(0),
    "dvm_patience": _seconds(1),
    "keep_jobs": lambda value, what: parse_integer(value, what, 0, 10**9),
}


def load_settings(flags: dict[str, Any]) -> Settings:
    """Read the file that `flags["config"]` names, or else the user's own config. Flags outrank it."""
    path = flags.get("config") or default_config_path(os.environ)
    tables = read_config(path) if flags.get("config") or os.path.exists(path) else {}
    if tables.get("job"):
        check_defaults(tables["job"], path)
    node = NodeSettings(**_parse(tables.get("node", {}), _NODE, f"{path}: [node] "))
    pool = PoolSettings(**_parse(tables.get("pool", {}), _POOL, f"{path}: [pool] "))
    node = replace(node, **_parse({key: flags[key] for key in flags if key in _NODE}, _NODE, "--"))
    pool = replace(pool, **_parse({key: flags[key] for key in flags if key in _POOL}, _POOL, "--"))
    quotas = _configured(tables.get("quotas", {}), parse_quota, "quotas", "default", path)
    pool = replace(pool, offerings=_offerings(tables.get("offerings", {}), path), quotas=tuple(quotas))
    for less, more in (("default_time", "max_time"), ("idle_warn", "idle_end")):
        if (getattr(pool, less) or 0) > (getattr(pool, more) or math.inf):
            raise BadRequest(f"{path}: [pool] {less} is longer than {more}")
    options = {}
    for monitor, table in tables.get("monitors", {}).items():
        if not isinstance(table, dict):
            raise BadRequest(f"{path}: {quoted(monitor)} must be under a heading such as [monitors.nvml]")
        options[monitor] = plain_keys(table, path)
    monitors = node.monitors
    if node.simulate:
        monitors = ("simulated",)
        options["simulated"] = options.get("simulated", {}) | {"cards": node.simulate}
    devices = DeviceSettings(
        monitors=monitors,
        options=options,
        offer=node.cards,
        keep_back=node.keep_back,
        deadline=node.probe_deadline,
    )
    try:
        kubernetes = parse_kubernetes(tables.get("kubernetes", {}), KubernetesSettings())
    except BadRequest as error:
        raise BadRequest(f"{path}: [kubernetes] {error}") from None
    return Settings(node, pool, devices, kubernetes)


def _offerings(tables: dict[str, Any], path: str) -> tuple[Offering, ...]:
    if len(tables) > MAX_OFFERINGS:
        raise BadRequest(f"{path} defines {len(tables):,} offerings; the limit is {MAX_OFFERINGS:,}")
    offerings: dict[str, Offering] = {}
    for offering in _configured(tables, parse_offering, "offerings", "small", path):
        if offerings.setdefault(offering.name, offering) is not offering:
            raise BadRequest(f"{path}: the offering {offering.name} is defined twice, in two spellings")
    return tuple(offerings.values())


def _configured(
    tables: dict[str, Any], parse: Callable[[str, dict[str, Any]], T], heading: str, example: str, path: str
) -> Iterator[T]:
    """Parse each `[heading.NAME]` table, and mark the result as coming from the config."""
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise BadRequest(f"{path}: {quoted(name)} must be under a heading such as [{heading}.{example}]")
        try:
            yield structs.replace(parse(name, plain_keys(table, path)), configured=True)
        except BadRequest as error:
            raise BadRequest(f"{path}: [{heading}.{printable(name[:80])}] {error}") from None


def _parse(
    table: dict[str, Any], parsers: dict[str, Callable[[object, str], Any]], at: str
) -> dict[str, Any]:
    for key in table:
        if key not in parsers:
            raise BadRequest(f"{at}has an unknown key {quoted(key)}{_hint(key, parsers)}")
    return {
        key: parsers[key](value, at + (key.replace("_", "-") if at == "--" else key))
        for key, value in table.items()
    }


def _hint(key: str, known: Iterable[str]) -> str:
    if key in _NODE or key in _POOL:
        return f"; it belongs under {'[node]' if key in _NODE else '[pool]'}"
    return did_you_mean("mem" if key in ("memory", "ram") else key, known)
