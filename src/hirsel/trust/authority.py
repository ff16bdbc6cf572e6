"""This module is the pool's own certificate authority. A node's private key never leaves that node.

Certificates do not expire, so no week-long run ends on a date and no clock need be right. What
ends a node's access is its removal from the list of members.
"""

from __future__ import annotations

import datetime
import logging
import os

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hirsel.home.files import write_file
from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest, HirselError

logger = logging.getLogger(__name__)

_NAME = "Hirsel pool"
_PEM = serialization.Encoding.PEM
_FOREVER = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)


def new_key() -> tuple[bytes, str]:
    """Return a new private key and its public key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, _public_half(key)


def _public_half(key: ec.EllipticCurvePrivateKey) -> str:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def fingerprint_of(certificate: bytes) -> str:
    return x509.load_pem_x509_certificate(certificate).fingerprint(hashes.SHA256()).hex()


class Authority:
    """The pool's signing key and certificates. It certifies the public key of each node that enrols."""

    def __init__(self, home: Home) -> None:
        """Load the home's authority, or make one."""
        self.server_key = os.path.join(home.authority, "controller.pem")
        own_key = os.path.join(home.authority, "authority.key")
        if not os.path.exists(home.authority_certificate):
            self._create(home, own_key)
        try:
            self._adopt(_read(own_key))
            self.certificate = self._own_certificate(home.authority_certificate).decode()
            self.server_fingerprint = fingerprint_of(_read(self.server_key))
            self.owner_fingerprint = fingerprint_of(_read(home.owner_key))
        except (OSError, ValueError) as error:
            raise HirselError(
                f"the pool's authority in {home.authority} is damaged ({error}); restore it from a backup, "
                "or delete the folder and have every node join again"
            ) from None

    def _create(self, home: Home, own_key: str) -> None:
        os.makedirs(home.authority, 0o700, exist_ok=True)
        private, public = new_key()
        self._adopt(private)
        write_file(own_key, private)
        for path, name, usage in (
            (self.server_key, "controller", ExtendedKeyUsageOID.SERVER_AUTH),
            (home.owner_key, "owner", ExtendedKeyUsageOID.CLIENT_AUTH),
        ):
            key, its_public = new_key()
            write_file(path, key + self._sign(name, its_public, usage))
        write_file(home.authority_certificate, self._sign(_NAME, public, None))  # last: all is there

    def _adopt(self, private: bytes) -> None:
        key = serialization.load_pem_private_key(private, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("its key is of the wrong kind")
        self._key = key

    def _own_certificate(self, path: str) -> bytes:
        """Return the authority's certificate, after reissuing one that has no key usage.

        Strict verifiers, such as Python's from 3.13, refuse an authority without one. The new certificate
        has the same name and key, so both verify everything that the authority has signed or will sign.
        Invitations and tokens pin the controller's certificate, which does not change.
        """
        certificate = x509.load_pem_x509_certificate(stored := _read(path))
        if any(isinstance(each.value, x509.KeyUsage) for each in certificate.extensions):
            return stored
        if certificate.public_key() != self._key.public_key():
            raise ValueError("its certificate does not belong to its key")
        reissued = self._sign(_NAME, _public_half(self._key), None)
        try:
            write_file(path, reissued)
        except HirselError as error:
            logger.warning("strict TLS clients will refuse %s, which cannot be reissued: %s", path, error)
        return reissued

    def certify(self, node: str, public_key: str) -> bytes:
        return self._sign(f"node {node}", public_key, ExtendedKeyUsageOID.CLIENT_AUTH)

    def _sign(self, name: str, public_key: str, usage: x509.ObjectIdentifier | None) -> bytes:
        try:
            key = serialization.load_pem_public_key(public_key.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise BadRequest("the node's public key must be an elliptic-curve key in PEM")
        builder = (
            x509.CertificateBuilder(_name(_NAME), _name(name), key, x509.random_serial_number(), *_FOREVER)
            .add_extension(x509.BasicConstraints(ca=usage is None, path_length=None), critical=True)
            .add_extension(_key_usage(is_authority=usage is None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        if usage is not None:
            builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=True)
        if usage == ExtendedKeyUsageOID.SERVER_AUTH:  # for clients that insist on a name, as Prometheus does
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("hirsel")]), False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _key_usage(is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
