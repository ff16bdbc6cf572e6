"""These handlers serve tokens, quotas and usage."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import unquote

from hirsel.controller.authentication import Authenticator
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.errors import BadRequest, Denied, NotFound
from hirsel.model.jobs.options import check_names, parse_text
from hirsel.model.quotas import Quota, parse_quota, parse_user
from hirsel.model.text import quoted
from hirsel.scheduling.policy.offerings import offering_named
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call
from hirsel.trust.invitation import Invitation, token_word

_WEEK = 7 * 86400.0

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

    async def quotas(self, call: Call) -> View:
        state = self._controller.pool.state
        return {"quotas": [_quota(state.quotas[user]) for user in sorted(state.quotas)]}

    async def set_quota(self, call: Call) -> View:
        quota = parse_quota(unquote(call.target), call.fields)
        for name in quota.offerings:
            offering_named(self._controller.pool.state, name)
        self._controller.apply_and_commit(events.QuotaSet(quota.user, quota))
        return _quota(quota)

    async def remove_quota(self, call: Call) -> View:
        self._controller.apply_and_commit(events.QuotaSet(user := parse_user(unquote(call.target)), None))
        return {"user": user}

    async def usage(self, call: Call) -> View:
        controller = self._controller
        if not (span := _WEEK if call.fields.get("since") is None else call.duration("since")):
            raise BadRequest("--since must be a time such as 24h or 30d")
        controller.apply(events.Tallied())
        controller.flush()
        state, since = controller.pool.state, controller.clock.now() - span
        totals = controller.store.usage(since)
        views = []
        for user in sorted(
            totals.keys() | {name for name, each in state.users.items() if each.held.millicards}
        ):
            leased, idle, outside = totals.get(user, (0.0, 0.0, 0.0))
            quota = state.quota_of(user)
            views.append(
                {
                    "user": user or None,
                    "gpu_hours": leased / 3600,
                    "idle_gpu_hours": min(idle, leased) / 3600,
                    "outside_gpu_hours": outside / 3600,
                    "gpus_now": state.users[user].held.millicards / 1000 if user in state.users else 0,
                    "quota": _quota(quota) if quota and user else None,
                }
            )
        return {"since": since, "users": sorted(views, key=lambda view: -view["gpu_hours"])}


def _quota(quota: Quota) -> View:
    gpus = None if quota.millicards is None else quota.millicards / 1000
    source = "config" if quota.configured else "command"
    return {"user": quota.user, "gpus": gpus, "offerings": quota.offerings, "source": source}
