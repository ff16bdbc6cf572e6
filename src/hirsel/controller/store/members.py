"""This module stores invitations, and the certificates of nodes. Secrets are stored only as hashes."""

from __future__ import annotations

from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.database import Database
from hirsel.model.errors import BadRequest
from hirsel.model.units import format_duration
from hirsel.trust.invitation import digest_of

_KEEP_EXPIRED_SECONDS = 30 * 86400
"""An expired invitation is told apart from a wrong one for this long."""


class MemberRegistry:
    """The registry knows which invitations are open, and which nodes' certificates are good."""

    def __init__(self, database: Database, clock: PoolClock) -> None:
        self._database, self._clock = database, clock

    def invite(self, secret: str, lifetime: float) -> float:
        now = self._clock.now()
        with self._database.transaction() as sql:
            sql.execute(
                "DELETE FROM invitations WHERE expires_at < ?", (self._clock.ago(_KEEP_EXPIRED_SECONDS),)
            )
            sql.execute("INSERT INTO invitations VALUES (?, ?, ?)", (digest_of(secret), now, now + lifetime))
        return now + lifetime

    def revoke_invitations(self) -> int:
        return self._database.write("DELETE FROM invitations WHERE expires_at > ?", self._clock.now())

    def check_invitation(self, secret: str, node: str) -> None:
        sql, advice = self._database.sql, "ask for a new one with `hirsel invite`"
        query = "SELECT made_at, expires_at FROM invitations WHERE digest = ?"
        if (row := sql.execute(query, (digest_of(secret),)).fetchone()) is None:
            raise BadRequest(f"the invitation is not valid in this pool, or was revoked; {advice}")
        if (late := self._clock.now() - row[1]) >= 0:
            raise BadRequest(f"the invitation expired {format_duration(late)} ago; {advice}")
        if sql.execute("SELECT 1 FROM members WHERE node = ? AND removed_at >= ?", (node, row[0])).fetchone():
            raise BadRequest(f"this node was removed from the pool after the invitation was made; {advice}")

    def admit(self, node: str, fingerprint: str) -> None:
        self._database.write("REPLACE INTO members VALUES (?, ?, NULL)", node, fingerprint)

    def remove(self, node: str) -> None:
        self._database.write("UPDATE members SET removed_at = ? WHERE node = ?", self._clock.now(), node)

    def member(self, fingerprint: str) -> str | None:
        query = "SELECT node FROM members WHERE fingerprint = ? AND removed_at IS NULL"
        node: str | None = self._database.value(query, fingerprint)
        return node

    def was_removed(self, fingerprint: str) -> bool:
        return bool(self._database.value("SELECT removed_at FROM members WHERE fingerprint = ?", fingerprint))

    def has_members(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM members WHERE removed_at IS NULL"))
