"""These handlers serve tokens, and say who is calling."""

from __future__ import annotations

from collections.abc import Callable

from hirsel.controller import user_lookup
from hirsel.controller.authentication import Authenticator
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.errors import Denied, NotFound
from hirsel.model.jobs.options import check_names, parse_text
from hirsel.model.quotas import parse_user
from hirsel.model.text import quoted
from hirsel.transport.http_server import Call
from hirsel.trust.invitation import Invitation, token_word

Locate = Callable[[], tuple[list[str], str]]
"""This returns the addresses at which the pool listens, if any, and its certificate's fingerprint."""


class AccountHandlers:
    """The handlers for users' accounts, which need to know who may call and where the pool listens."""

    def __init__(self, controller: Controller, authenticator: Authenticator, locate: Locate) -> None:
        self._controller, self._authenticator, self._locate = controller, authenticator, locate

    async def me(self, call: Call) -> View:
        return {"user": call.caller.name, "admin": call.caller.admin, "shared": self._authenticator.shared}

    async def act_for(self, call: Call) -> View:
        """Limit this connection, which a node has opened, to the rights of one of that node's users."""
        self._authenticator.narrow(call.stream, user := parse_user(call.fields.get("user")))
        return {"user": user}

    async def tokens(self, call: Call) -> View:
        tokens = self._authenticator.tokens.of(None if call.caller.admin else call.caller.name)
        return {"tokens": [token._asdict() for token in tokens]}

    async def make_token(self, call: Call) -> View:
        check_names(call.fields, ("user", "name", "expires", "read_only"))
        user = parse_user(call.fields.get("user") or call.caller.name)
        if user != call.caller.name and not (call.caller.admin and self._authenticator.shared):
            raise Denied("only the administrators of a shared pool may make tokens for others")
        user_lookup.refresh(self._controller, [user])  # so that the token ends with the account
        name = None if call.fields.get("name") is None else parse_text(call.fields["name"], "--name")
        token, secret = self._authenticator.tokens.make(
            user, name, call.duration("expires"), call.flag("read_only")
        )
        addresses, fingerprint = self._locate()
        word = token_word(Invitation(addresses, fingerprint, secret))
        return token._asdict() | {"token": word, "addresses": addresses}

    async def revoke(self, call: Call) -> View:
        if all(token["id"] != call.target for token in (await self.tokens(call))["tokens"]):
            raise NotFound(f"there is no token {quoted(call.target)}; `hirsel token list` shows their ids")
        self._authenticator.tokens.revoke(call.target)
        return {"id": call.target}
