"""This module holds what a worker is told of its cluster, and chooses where the scheduler listens."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import socket
import sys
from typing import Any, NamedTuple

import psutil
from distributed import Security

from hirsel import __version__
from hirsel.model.addresses import parse_address
from hirsel.model.errors import HirselError

VARIABLE = "HIRSEL_DASK_CLUSTER"
"""A job's environment is hidden from other users, as its arguments are not, so the key travels here."""
_VERSIONS = f"Python {sys.version_info.major}.{sys.version_info.minor} and Hirsel {__version__}"


class Contact(NamedTuple):
    """This is all that a worker needs to join its cluster."""

    addresses: list[str]
    certificate: str
    key: str
    path: list[str]
    """This is the caller's `sys.path`."""
    threads: int
    memory_bytes: int

    def as_text(self) -> str:
        return json.dumps(self._asdict() | {"versions": _VERSIONS})

    @classmethod
    def from_text(cls, text: str) -> Contact:
        """Refuse a caller with other versions, whose pickled functions could crash this Python."""
        fields = json.loads(text)
        if (theirs := fields.pop("versions")) != _VERSIONS:
            raise HirselError(f"this worker has {_VERSIONS}, but needs the caller's: {theirs}")
        return cls(**fields)


def security_of(certificate: str, key: str) -> Security:
    """Return settings under which a connection needs this key at both of its ends."""
    roles = ("client", "scheduler", "worker")
    own = {f"tls_{role}_cert": certificate for role in roles} | {f"tls_{role}_key": key for role in roles}
    return Security(require_encryption=True, tls_ca_file=certificate, **own)


def hosts_to_listen_on(status: dict[str, Any]) -> list[str]:
    """Return the addresses of this machine at which a pool's nodes may reach it, the likeliest first.

    Only a pool that takes no other machines is served on loopback. Otherwise nodes may yet join from any
    of this machine's networks.
    """
    controller = status["controller"]
    peers = [node["address"] for node in status["nodes"] if node["address"]]
    if controller["address"]:
        peers.append(parse_address(controller["address"], "the controller's address")[0])
    routed = [host for host in map(_own_address_towards, dict.fromkeys(peers)) if host]
    if all(map(_is_loopback, routed)) and len(routed) == len(set(peers)):
        return ["127.0.0.1"]
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    entries = (entry for name, entries in psutil.net_if_addrs().items() if name in up for entry in entries)
    others = [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [host for host in dict.fromkeys(routed + others) if not _is_loopback(host)] or ["127.0.0.1"]


def _own_address_towards(peer: str) -> str | None:
    """Ask the kernel for its route. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own: str = probe.getsockname()[0]
        # A machine's name often stands for 127.0.1.1 on itself alone, and says nothing of its networks.
        return own if not _is_loopback(own) or peer == "localhost" or _is_loopback(peer) else None
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
