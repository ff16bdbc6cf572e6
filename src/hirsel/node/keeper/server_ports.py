"""This module gives a rank the port of `--port`, and finds where its server listens."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import random
import socket
import struct
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from hirsel.home.port_claims import claim
from hirsel.node.keeper.programs import CannotStart

_PORTS = range(15_000, 20_000)
"""These are below those of `MASTER_PORT`, of Kubernetes's services and of outgoing connections."""
_LISTENING = "0A"


class ServerPort(NamedTuple):
    """This is a rank's port, with the claim that keeps other jobs off it."""

    number: int
    claim: socket.socket | None

    def release(self) -> None:
        if self.claim:
            self.claim.close()


class NoServer(Exception):
    """The job's user has no server on the job's port."""


def take_port(wanted: int, rank: int) -> ServerPort:
    """Claim that port, or any free one for 0. A named port is rank 0's, and other ranks are only told it."""
    if wanted and rank:
        return ServerPort(wanted, None)
    for port in [wanted] if wanted else random.sample(_PORTS, 1000):
        if (mark := claim(port)) is None:
            problem = "another job there has it"
        elif problem := _why_unusable(port):
            mark.close()
        else:
            return ServerPort(port, mark)
    if wanted:
        raise CannotStart(
            125, f"port {wanted} is not free: {problem}; --port with no number picks a free one"
        )
    raise CannotStart(125, f"no TCP port from {_PORTS[0]} to {_PORTS[-1]} is free")


def _why_unusable(port: int) -> str:
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do
                trial.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return "another program there uses it"
            if error.errno == errno.EACCES:
                return "only root may listen on it"
    return ""


def server_address(port: int) -> tuple[socket.AddressFamily, str]:
    """Return an address of this node at which this user listens on the port.

    Another user may take the port before the job does, and must not be sent what is meant for the job.
    """
    found = [(host, uid) for host, number, uid in _listeners() if number == port]
    if not found:
        raise NoServer(f"nothing listens on its port, {port}, yet")
    if any(uid != os.geteuid() for _, uid in found):
        raise NoServer(f"another user's program listens on its port, {port}")
    host = found[0][0]
    if isinstance(host, ipaddress.IPv6Address) and host.is_unspecified and _has_ipv6_loopback():
        return socket.AF_INET6, "::1"
    if host.is_unspecified:
        return socket.AF_INET, "127.0.0.1"
    return socket.AF_INET if host.version == 4 else socket.AF_INET6, str(host)


def _listeners() -> Iterator[tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int, int]]:
    """Yield each listener's address, port and owner. The kernel lists them before all other sockets."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            file.readline()
            for fields in takewhile(lambda fields: fields[3] == _LISTENING, map(str.split, file)):
                digits, _, port = fields[1].partition(":")
                words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
                yield (
                    ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)),
                    int(port, 16),
                    int(fields[7]),
                )


def _has_ipv6_loopback() -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as trial:
        trial.bind(("::1", 0))
        return True
    return False
