"""An invitation is one word that holds the controller's addresses, its fingerprint and a secret."""

from __future__ import annotations

import base64
import zlib
from typing import NamedTuple

from hirsel.model.errors import BadRequest

_PREFIX = "hirsel1"
_SECRET = 20
_FINGERPRINT = 32


class Invitation(NamedTuple):
    addresses: list[str]
    fingerprint: str
    secret: str
    """It and the fingerprint are in hex."""

    def word(self) -> str:
        # Base 32 has no character that a shell, a chat program or a double click treats specially.
        body = bytes.fromhex(self.fingerprint + self.secret) + " ".join(self.addresses).encode()
        return _PREFIX + base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()


def new_secret() -> str:
    import secrets

    return secrets.token_hex(_SECRET)


def parse_invitation(text: str) -> Invitation:
    word = "".join(text.split()).strip("'\"`").lower()  # a mail program may have folded it
    if not word.startswith(_PREFIX):
        if word[:6] == _PREFIX[:6] and word[6:7].isdigit():
            raise BadRequest("the invitation comes from a newer release of Hirsel; upgrade this machine")
        raise BadRequest(f"that is not an invitation; `hirsel invite` prints one, and it begins {_PREFIX}")
    digits = word.removeprefix(_PREFIX)
    try:
        data = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
    except ValueError:
        data = b""
    body, keys = data[:-4], _FINGERPRINT + _SECRET
    if len(body) > keys and data[-4:] == _checksum(body):
        addresses = body[keys:].decode(errors="replace").split()
        invitation = Invitation(addresses, body[:_FINGERPRINT].hex(), body[_FINGERPRINT:keys].hex())
        if invitation.word() == word:
            return invitation
    raise BadRequest(
        "the invitation is cut off or mistyped; copy the whole word that `hirsel invite` printed"
    )


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")
