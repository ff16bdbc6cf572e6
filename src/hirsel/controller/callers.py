"""Who is calling: the peer of a Unix socket, a node and whom it vouches for, or the bearer of a token."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from tornado.iostream import IOStream

from hirsel.controller.api.http import Caller
from hirsel.controller.tokens import Tokens
from hirsel.home.users import name_of, own_name
from hirsel.model.errors import Denied, Unidentified


class Callers:
    def __init__(self, tokens: Tokens, admins: Sequence[str], shared: bool) -> None:
        self.tokens, self.shared, self._admins, self._owner = tokens, shared, admins, own_name()
        self._known: WeakKeyDictionary[IOStream, str | None] = WeakKeyDictionary()
        self.on_bearer: Callable[[IOStream], None] = lambda stream: None
        """Told of a connection that has shown a good token."""

    def trust(self, stream: IOStream) -> None:
        """It has a node's certificate, so it is the pool's owner until it says whom it acts for."""
        self._known[stream] = self._owner

    def meet(self, stream: IOStream, uid: int) -> None:
        self._known[stream] = self._owner if uid == os.geteuid() else name_of(uid)

    def narrow(self, stream: IOStream, user: str) -> None:
        self._known[stream] = user

    def identify(self, stream: IOStream, authorization: str | None) -> Caller:
        if authorization is not None:
            scheme, _, token = authorization.partition(" ")
            if (user := self.tokens.user_of(token) if scheme.lower() == "bearer" else None) is None:
                raise Unidentified("the token is not valid in this pool, or was revoked")
            self.on_bearer(stream)
        elif (user := self._known.get(stream)) is None:
            raise Unidentified("the pool does not know who is calling; that needs a user name, or a token")
        if user != self._owner and not self.shared:
            raise Denied("this pool serves only its owner")
        return Caller(user, admin=user == self._owner or self._is_admin(user), owner=user == self._owner)

    def _is_admin(self, user: str) -> bool:
        for group in (name[1:] for name in self._admins if name.startswith("@")):
            with contextlib.suppress(KeyError):
                if grp.getgrnam(group).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid):
                    return True
        return user in self._admins
