"""One port serves three kinds of caller, told apart in the TLS handshake by ALPN."""

from __future__ import annotations

import hashlib
import ssl

from hirsel.model.errors import HirselError

DASK = "hirsel-dask"
API = "http/1.1"
ENROL = "hirsel-enrol"


def fingerprint(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()


def server_context(authority: str, key_file: str) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, [DASK, ENROL, API])
    context.verify_mode = ssl.CERT_OPTIONAL  # a node that is enrolling has no certificate yet
    context.num_tickets = 0
    _load(context, authority, key_file)
    return context


def member_context(purpose: str, authority: str, key_file: str) -> ssl.SSLContext:
    """Make a node's context. The authority signs one server certificate, so no host name is checked."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, [purpose])
    _load(context, authority, key_file)
    return context


def enrolling_context(purpose: str = ENROL) -> ssl.SSLContext:
    """Make a context that verifies nothing. The caller must compare the fingerprint before it sends."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, [purpose])
    context.verify_mode = ssl.CERT_NONE
    return context


def _context(protocol: ssl._SSLMethod, purposes: list[str]) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(purposes)
    return context


def _load(context: ssl.SSLContext, authority: str, key_file: str) -> None:
    try:
        context.load_verify_locations(cadata=authority)
        context.load_cert_chain(key_file)
    except (OSError, ValueError) as error:
        raise HirselError(f"cannot load the key and certificate in {key_file}: {error}") from None
