"""This is the pool's one TCP port. Nothing reaches Dask until the caller's certificate is accepted.

Dask's own TLS listener admits any certificate that the authority ever signed, and unpickles what
comes. This one checks the list of members first, and only then hands the stream to the scheduler.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream, SSLIOStream
from tornado.netutil import bind_sockets
from tornado.tcpserver import TCPServer

from hirsel.controller.authentication import Authenticator
from hirsel.controller.listeners.agents import ControllerPlugin
from hirsel.controller.store.members import MemberRegistry
from hirsel.model.addresses import format_address, parse_address
from hirsel.model.errors import BadRequest, Removed, Unlisted
from hirsel.transport.dask_servers import LARGEST_BUFFER, PoolScheduler, tls_comm
from hirsel.transport.http_server import BoundRoute, Call, http_server
from hirsel.trust import tls
from hirsel.trust.authority import Authority

_AUTHENTICATION_TIMEOUT = 10.0
_MAX_ANONYMOUS = 256
"""Past this many unauthenticated connections the oldest is dropped, so that none can block the port."""
_ENROLMENT_BYTES = 2**14


async def _tell_removed(call: Call) -> None:
    raise Removed("this node was removed from the pool; `hirsel join` with a new invitation brings it back")


async def _tell_unlisted(call: Call) -> None:
    raise Unlisted(
        "the pool's store does not list this node, as when it is restored from before the node joined; "
        "`hirsel join` with a new invitation brings it back, with the ranks that still run here"
    )


class TlsListener(TCPServer):
    """The TLS server that hands each connection to Dask, the API or enrolment, by ALPN and certificate."""

    def __init__(
        self, authority: Authority, registry: MemberRegistry, authenticator: Authenticator, listen: str
    ) -> None:
        context = tls.server_context(authority.certificate, authority.server_key)
        super().__init__(ssl_options=context, max_buffer_size=LARGEST_BUFFER)
        self.authority, self._registry, self._authenticator = authority, registry, authenticator
        authenticator.on_bearer = self._accept_bearer
        self.host, port = parse_address(listen, "--listen")
        try:
            self._bound = bind_sockets(port, self.host, backlog=1024)
        except OSError as error:
            raise BadRequest(f"cannot listen on {listen}: {error.strerror}") from None
        self.port: int = self._bound[0].getsockname()[1]
        self._named_address = None
        if "SLURM_JOB_ID" in os.environ:  # a cluster's nodes know each other by name
            with contextlib.suppress(OSError):
                self._named_address = socket.gethostbyname(socket.gethostname())
        self._stopped_serving = False
        self._anonymous: dict[IOStream, None] = {}
        self._members: WeakKeyDictionary[IOStream, str] = WeakKeyDictionary()
        self._removed = http_server([(method, ".*", _tell_removed) for method in ("GET", "POST")])
        self._unlisted = http_server([(method, ".*", _tell_unlisted) for method in ("GET", "POST")])

    def open(
        self, scheduler: PoolScheduler, plugin: ControllerPlugin, api: HTTPServer, enrol: Sequence[BoundRoute]
    ) -> None:
        self._scheduler, self._plugin, self._api = scheduler, plugin, api
        self._enrolment = http_server(enrol, _ENROLMENT_BYTES, max_header_size=_ENROLMENT_BYTES)
        self.add_sockets(self._bound)

    def addresses(self) -> list[str]:
        """Return the addresses at which other machines may reach the port, likeliest first."""
        if self.host not in ("0.0.0.0", "::"):
            return [format_address(self.host, self.port)]
        family = socket.AF_INET6 if self.host == "::" else socket.AF_INET
        # Every machine with Docker or libvirt has the same address on these.
        hosts = [
            entry.address
            for name, entries in psutil.net_if_addrs().items()
            if not name.startswith(("docker", "virbr", "br-"))
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        outward = [host for host in hosts if not host.startswith("127.") and host != "::1"]
        outward.sort(key=lambda host: (host != self._named_address, host.startswith("169.254.")))
        return [format_address(host, self.port) for host in outward[:8] or hosts]

    def only_on_loopback(self) -> bool:
        """Say whether only loopback is bound, as by `--listen $(hostname)` on Debian, which is 127.0.1.1."""
        return all(ipaddress.ip_address(bound.getsockname()[0]).is_loopback for bound in self._bound)

    def stop(self) -> None:
        """Stop listening and close every connection, since the store is about to close."""
        super().stop()
        self._stopped_serving = True
        for stream in [*self._anonymous, *self._members]:
            stream.close()

    def disconnect(self, node: str) -> None:
        for stream, owner in list(self._members.items()):
            if owner == node:
                stream.close()

    async def handle_stream(self, stream: IOStream, address: tuple[Any, ...]) -> None:
        assert isinstance(stream, SSLIOStream)
        self._anonymous[stream] = None
        if len(self._anonymous) > _MAX_ANONYMOUS:
            self._reject(next(iter(self._anonymous)))
        asyncio.get_running_loop().call_later(_AUTHENTICATION_TIMEOUT, self._reject, stream)
        with contextlib.suppress(OSError):
            await stream.wait_for_handshake()
        if stream.closed() or self._stopped_serving:
            self._reject(stream)
            return
        stream.set_nodelay(True)
        assert isinstance(stream.socket, ssl.SSLSocket)
        purpose, certificate = stream.socket.selected_alpn_protocol(), stream.socket.getpeercert(True)
        if node := self._member(certificate):
            self._anonymous.pop(stream, None)
            self._members[stream] = node
            if purpose == tls.DASK:
                await self._hand_to_dask(stream, address, node)
            else:
                self._authenticator.trust(stream)
                self._api.handle_stream(stream, address)
        elif purpose == tls.ENROL:
            stream.max_buffer_size = 8 * _ENROLMENT_BYTES
            self._enrolment.handle_stream(stream, address)
        elif certificate and purpose == tls.API:
            removed = self._registry.was_removed(tls.fingerprint(certificate))
            (self._removed if removed else self._unlisted).handle_stream(stream, address)
        elif purpose in (tls.API, None) and not certificate:
            # The API reads no body before it has seen a token.
            self._api.handle_stream(stream, address)
        else:
            self._reject(stream)

    def _accept_bearer(self, stream: IOStream) -> None:
        if stream in self._anonymous:
            del self._anonymous[stream]
            self._members[stream] = ""

    def _member(self, certificate: bytes | None) -> str | None:
        if certificate is None:
            return None
        fingerprint = tls.fingerprint(certificate)
        return (
            "owner" if fingerprint == self.authority.owner_fingerprint else self._registry.member(fingerprint)
        )

    def _reject(self, stream: IOStream) -> None:
        if stream in self._anonymous:
            del self._anonymous[stream]
            stream.close()

    async def _hand_to_dask(self, stream: IOStream, address: tuple[Any, ...], node: str) -> None:
        comm = tls_comm(stream, self.addresses()[0], format_address(*address[:2]))
        self._plugin.certified[comm] = node
        with contextlib.suppress(OSError):
            await self._scheduler.serve_comm(comm)
