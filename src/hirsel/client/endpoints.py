"""These are the ways to reach a controller. Each authenticates its peer before anything is sent."""

from __future__ import annotations

import os
import socket
import sys
from typing import TYPE_CHECKING, Any

from hirsel.home.files import read_json
from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest, HirselError, Unavailable

if TYPE_CHECKING:
    import ssl

    from hirsel.trust.invitation import Invitation

_CONNECT_TIMEOUT = 4.0


class SocketEndpoint:
    """This is a Unix socket, whose server must be this user or root."""

    def __init__(self, path: str) -> None:
        self.path = path

    def open(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self.path)
            uid = int.from_bytes(
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[4:8], sys.byteorder
            )
            if uid not in (os.geteuid(), 0):  # a job's environment is not for a stranger's socket
                raise PermissionError
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise HirselError(f"the pool at {self.path} belongs to another user") from None
            raise Unavailable(f"no pool answers at {self.path}: {error.strerror or error}") from None
        return connection


class OfflineEndpoint:
    """This reaches a Slurm pool between allocations, by starting a process to answer one connection."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def open(self) -> socket.socket:
        import subprocess

        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "hirsel.daemon.slurm.offline_api", self._home.path]
            quiet = subprocess.DEVNULL
            done = subprocess.run(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
            )
        if done.returncode:
            ours.close()
            raise HirselError(f"cannot open the pool in {self._home.path}: `{' '.join(command)}` fails")
        return ours


class TlsEndpoint:
    """This tries a controller's addresses over TLS, beginning with the one that last answered."""

    def __init__(self, addresses: list[str], context: ssl.SSLContext) -> None:
        self.addresses, self._context = list(addresses), context

    def open(self) -> socket.socket:
        from hirsel.model.addresses import parse_address

        problems = []
        for address in self.addresses:
            try:
                with socket.create_connection(parse_address(address, "address"), _CONNECT_TIMEOUT) as plain:
                    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    connection = self._context.wrap_socket(plain)
                self._check(connection)
            except OSError as error:
                foreign = "CERTIFICATE_VERIFY_FAILED" in str(error)
                problems.append(
                    f"{address}: {'another pool answers there' if foreign else error.strerror or error}"
                )
                continue
            self.addresses = [address, *(other for other in self.addresses if other != address)]
            return connection
        raise Unavailable(
            f"cannot reach the pool's controller from {os.uname().nodename} ({'; '.join(problems)})"
        )

    def _check(self, connection: ssl.SSLSocket) -> None:
        """Check the peer further. Here the context has already verified its certificate."""


class InvitedEndpoint(TlsEndpoint):
    """This trusts the certificate whose fingerprint is in an invitation or a token."""

    def __init__(self, invitation: Invitation, as_bearer: bool = False) -> None:
        from hirsel.trust import tls

        super().__init__(invitation.addresses, tls.enrolling_context(tls.API if as_bearer else tls.ENROL))
        self._fingerprint = invitation.fingerprint

    def _check(self, connection: ssl.SSLSocket) -> None:
        from hirsel.trust import tls

        if tls.fingerprint(connection.getpeercert(True) or b"") != self._fingerprint:
            connection.close()
            raise ConnectionError("its fingerprint is not the one expected, so another pool answers there")


def read_membership(home: Home) -> dict[str, Any]:
    membership = read_json(home.membership)
    if membership is None or not {"addresses", "authority"} <= membership.keys():
        raise BadRequest(
            f"{home.path} holds no node's identity; join with the word that `hirsel invite` prints"
        )
    return membership


def member_endpoint(home: Home, membership: dict[str, Any]) -> TlsEndpoint:
    from hirsel.trust import tls

    return TlsEndpoint(
        membership["addresses"], tls.member_context(tls.API, membership["authority"], home.node_key)
    )


def owner_endpoint(home: Home, addresses: list[str]) -> TlsEndpoint:
    """Return the endpoint for a machine that shares the controller's home."""
    from hirsel.trust import tls

    with open(home.authority_certificate) as file:
        return TlsEndpoint(addresses, tls.member_context(tls.API, file.read(), home.owner_key))
