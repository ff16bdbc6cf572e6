"""An invitation or a token is one word that holds the controller's addresses, fingerprint and a secret."""

from __future__ import annotations

import base64
import re
import zlib
from typing import NamedTuple

from hirsel.model.errors import BadRequest

_PREFIX = "hirsel1"
_TOKEN_PREFIX, _NOWHERE = "hirseltoken1", "-"
_SECRET = 20
_FINGERPRINT = 32
_LONGEST = 2048
_MOST_TRIED = 16


class Invitation(NamedTuple):
    """What a machine needs to find a pool, to be sure of it, and to be admitted."""

    addresses: list[str]
    fingerprint: str
    secret: str
    """The secret and the fingerprint are in hex."""

    def word(self, prefix: str = _PREFIX) -> str:
        # Base 32 has no character that a shell, a chat program or a double click treats specially.
        body = bytes.fromhex(self.fingerprint + self.secret) + " ".join(self.addresses).encode()
        return prefix + base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()


def token_word(token: Invitation) -> str:
    """Encode a token like an invitation, so that its bearer can find the pool and be sure of it."""
    return token._replace(addresses=token.addresses or [_NOWHERE]).word(_TOKEN_PREFIX)


def parse_token(text: str) -> Invitation:
    token = _decode(text.strip().lower()[:_LONGEST], _TOKEN_PREFIX)
    if token is None:
        raise BadRequest("that is not a whole token; `hirsel token create` prints one")
    return token._replace(addresses=[address for address in token.addresses if address != _NOWHERE])


def new_secret() -> str:
    import secrets

    return secrets.token_hex(_SECRET)


def digest_of(secret: str) -> bytes:
    """Return the digest of a secret, which is all that the pool stores of it."""
    import hashlib

    return hashlib.sha256(secret.encode(errors="replace")).digest()


def parse_invitation(text: str) -> Invitation:
    """Find the invitation in text that a mail or chat program may have folded, quoted or surrounded."""
    text = text.lower()
    starts = [match.start() for match in re.finditer(_PREFIX, text)][:_MOST_TRIED]
    if not starts:
        if re.search(r"hirsel[2-9][a-z2-7]{16}", text):
            raise BadRequest("the invitation comes from a newer release of Hirsel; upgrade this machine")
        raise BadRequest(f"that is not an invitation; `hirsel invite` prints one, and it begins {_PREFIX}")
    found = {one.word(): one for start in starts if (one := _starting(text[start:]))}
    if len(found) > 1:
        raise BadRequest(f"there are {len(found)} different invitations in that text; give only one")
    if not found:
        raise BadRequest(
            "the invitation is cut off or mistyped; copy the whole word that `hirsel invite` printed"
        )
    return found.popitem()[1]


def _starting(text: str) -> Invitation | None:
    """Decode the invitation that the text starts with. Only the checksum tells where a folded one ends."""
    word = ""
    for piece in re.finditer(r"[a-z0-9]+", text[:_LONGEST]):
        if invitation := _decode(word := word + piece[0]):
            return invitation
    return None


def _decode(word: str, prefix: str = _PREFIX) -> Invitation | None:
    digits = word.removeprefix(prefix)
    try:
        data = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
    except ValueError:
        return None
    body, keys = data[:-4], _FINGERPRINT + _SECRET
    if len(body) <= keys or data[-4:] != _checksum(body):
        return None
    addresses = body[keys:].decode(errors="replace").split()
    invitation = Invitation(addresses, body[:_FINGERPRINT].hex(), body[_FINGERPRINT:keys].hex())
    return invitation if invitation.word(prefix) == word else None


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")
