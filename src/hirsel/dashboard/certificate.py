"""This module sets up the dashboard's TLS, with the user's certificate or a self-signed one that it keeps."""

from __future__ import annotations

import datetime
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hirsel.dashboard.guard import address_in
from hirsel.dashboard.paths import Options, Place
from hirsel.home.files import write_file
from hirsel.model.errors import BadRequest


def server_context(options: Options, place: Place) -> tuple[ssl.SSLContext, str | None]:
    """Return the context, and the fingerprint that a user must compare if the certificate is self-signed."""
    context, path = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), options.certificate or place.certificate
    if not options.certificate and not os.path.exists(path):
        write_file(path, _self_signed(options.host))
    try:
        context.load_cert_chain(path, options.private_key, password=lambda: b"")
        with open(path, "rb") as file:
            fingerprint = x509.load_pem_x509_certificate(file.read()).fingerprint(hashes.SHA256()).hex()
    except (OSError, ValueError) as error:
        cause = "it needs a certificate and its key in PEM, with no passphrase"
        files = " and ".join(filter(None, (path, options.private_key)))
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
            cause = error.strerror or cause
        raise BadRequest(f"cannot serve TLS from {files}: {cause}") from None
    return context, None if options.certificate else fingerprint


def _self_signed(host: str) -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Hirsel dashboard")])
    hosts = dict.fromkeys(
        name for name in (host, os.uname().nodename, "localhost", "127.0.0.1") if name.isascii()
    )
    names = [x509.IPAddress(found) if (found := address_in(name)) else x509.DNSName(name) for name in hosts]
    # It is made once, perhaps under a wrong clock, so its span does not hang on today's date alone.
    written = datetime.datetime(2025, 1, 1, tzinfo=datetime.UTC)
    span = min(now, written) - datetime.timedelta(days=1), max(now, written) + datetime.timedelta(days=3650)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *span)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private
