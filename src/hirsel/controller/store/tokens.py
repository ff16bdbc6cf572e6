"""A token identifies a caller who has no socket and no certificate. Only its hash is stored."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.database import Database
from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_TOKENS
from hirsel.trust.invitation import digest_of, new_secret, parse_token

_KEEP_EXPIRED_SECONDS = 86400
"""A token that only a wrong clock has expired works again once that is put right."""


class Token(NamedTuple):
    id: str
    user: str
    name: str | None
    made_at: float
    expires_at: float | None
    read_only: bool


class Tokens:
    """This class makes, finds and revokes the tokens in the store."""

    def __init__(self, database: Database, clock: PoolClock) -> None:
        self._database, self._clock = database, clock

    def make(self, user: str, name: str | None, lifetime: float | None, read_only: bool) -> tuple[Token, str]:
        """Return a new token and its secret, which is never seen again."""
        if len(self.of(user)) >= MAX_TOKENS:
            raise BadRequest(f"{user} has {MAX_TOKENS} tokens, which is the limit; revoke some")
        secret, now = new_secret(), self._clock.now()
        expires_at = None if lifetime is None else now + lifetime
        token = Token(digest_of(secret).hex()[:10], user, name, now, expires_at, read_only)
        with self._database.transaction() as sql:
            sql.execute("DELETE FROM tokens WHERE expires_at < ?", (self._clock.ago(_KEEP_EXPIRED_SECONDS),))
            sql.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?)", (digest_of(secret), *token))
        return token, secret

    def of(self, user: str | None) -> list[Token]:
        """Return one user's unexpired tokens, or everyone's."""
        return self._select("(?2 IS NULL OR user = ?2)", user)

    def find(self, word: str) -> Token | None:
        with contextlib.suppress(BadRequest):
            return next(iter(self._select("digest = ?2", digest_of(parse_token(word).secret))), None)
        return None

    def revoke(self, id: str) -> None:
        self._database.write("DELETE FROM tokens WHERE id = ?", id)

    def _select(self, condition: str, value: object) -> list[Token]:
        rows = self._database.sql.execute(
            "SELECT id, user, name, made_at, expires_at, read_only FROM tokens "
            f"WHERE (expires_at IS NULL OR expires_at > ?1) AND {condition} ORDER BY made_at",
            (self._clock.now(), value),
        )
        return [Token._make((*row, bool(read_only))) for *row, read_only in rows]
