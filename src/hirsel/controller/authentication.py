"""This module identifies callers: a Unix socket's peer, a node or its user, or a token's bearer."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from tornado.iostream import IOStream

from hirsel.controller.store.tokens import Tokens
from hirsel.home.users import name_of, own_name
from hirsel.model.errors import Denied, Unidentified
from hirsel.transport.http_server import Caller


class Authenticator:
    """The record of who is behind each connection, which names the caller of each request."""

    def __init__(self, tokens: Tokens, admins: Sequence[str], shared: bool) -> None:
        self.tokens, self.shared, self._admins, self._owner = tokens, shared, admins, own_name()
        self._known: WeakKeyDictionary[IOStream, str | None] = WeakKeyDictionary()
        self.on_bearer: Callable[[IOStream], None] = lambda stream: None
        """This is called with each connection that has shown a valid token."""

    def trust(self, stream: IOStream) -> None:
        """Treat a connection with a node's certificate as the pool's owner, until it names a user."""
        self._known[stream] = self._owner

    def on_connect(self, stream: IOStream, uid: int) -> None:
        self._known[stream] = self._owner if uid == os.geteuid() else name_of(uid)

    def narrow(self, stream: IOStream, user: str) -> None:
        self._known[stream] = user

    def identify(self, stream: IOStream, authorization: str | None) -> Caller:
        user, read_only, id = self._known.get(stream), False, None
        if authorization is not None:
            scheme, _, word = authorization.partition(" ")
            if (token := self.tokens.find(word) if scheme.lower() == "bearer" else None) is None:
                raise Unidentified("the token is not valid in this pool, or was revoked")
            user, read_only, id = token.user, token.read_only, token.id
            self.on_bearer(stream)
        elif user is None:
            raise Unidentified("the pool does not know who is calling; that needs a user name, or a token")
        if user != self._owner and not self.shared:
            raise Denied("this pool serves only its owner")
        owner = user == self._owner
        return Caller(user, not read_only and (owner or is_among(user, self._admins)), owner, read_only, id)


def is_among(user: str, names: Sequence[str]) -> bool:
    """Return whether the user is named, or is in a group that is named after an `@`."""
    for group in (name[1:] for name in names if name.startswith("@")):
        with contextlib.suppress(KeyError):
            if grp.getgrnam(group).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid):
                return True
    return user in names
