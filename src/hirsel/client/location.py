"""This module finds the pool, and knows whether one may be started where none runs."""

from __future__ import annotations

import contextlib
import os
import time
from socket import socket as Socket

from hirsel.client.endpoints import (
    InvitedEndpoint,
    SocketEndpoint,
    member_endpoint,
    owner_endpoint,
    read_membership,
)
from hirsel.home.files import lock_holder, read_json
from hirsel.home.layout import API_SOCKET, SHARED_HOME, SHARED_SOCKET, Home, default_home
from hirsel.home.records import is_elsewhere
from hirsel.model.errors import BadRequest, Unavailable
from hirsel.model.text import quoted_path
from hirsel.slurm.record import is_ours, is_slurms, may_still_run

_START_TIMEOUT = 180.0
_SHARED_IS_DOWN = "this machine's shared pool is down; root starts it with `hirsel up`"


class NotRunning(Unavailable):
    """No controller runs in a home where this machine may start one."""


class BetweenAllocations(NotRunning):
    """A Slurm pool is down. Its jobs can still be submitted and read."""


class Location:
    """This is the endpoint that `--pool` and the environment name: a home, a socket or a token's address."""

    def __init__(self, pool: str | os.PathLike[str] | None = None) -> None:
        named = os.fspath(pool or os.environ.get("HIRSEL_POOL", "")).removeprefix("unix://")
        self.named = bool(named)
        self.home: Home | None = None
        self.socket = named or SHARED_SOCKET
        if "://" in named or (":" in named and "/" not in named):
            raise BadRequest(
                f"--pool {quoted_path(named)} must be a pool's home or socket; for an address, `hirsel join`"
            )
        if named and os.path.isdir(os.path.expanduser(named)):
            self.home = Home(named)
        elif not named and (os.environ.get("HIRSEL_HOME") or not os.path.lexists(SHARED_SOCKET)):
            self.home = default_home(os.environ)
        elif not named and os.geteuid() == 0 and os.path.isdir(SHARED_HOME):
            self.home = Home(os.path.realpath(SHARED_HOME))
        self.token: str | None = None
        self._bearer: InvitedEndpoint | None = None
        if word := os.environ.get("HIRSEL_TOKEN"):
            self._use_token(word)

    def spelled(self) -> str | None:
        """Return what finds the same pool in another process, or `None` if the token says where it is."""
        return None if self._bearer else self.home.path if self.home else self.socket

    def _use_token(self, word: str) -> None:
        from hirsel.trust.invitation import parse_token, token_word

        try:
            token = parse_token(word)
        except BadRequest as error:
            raise BadRequest(f"HIRSEL_TOKEN: {error}") from None
        self.token = token_word(token)
        if token.addresses and not self.named:
            self.home, self._bearer = None, InvitedEndpoint(token, as_bearer=True)

    def open(self) -> Socket:
        if self._bearer:
            return self._bearer.open()
        if (home := self.home) is None:
            try:
                return SocketEndpoint(self.socket).open()
            except Unavailable:
                if self.named:
                    raise
                raise Unavailable(_SHARED_IS_DOWN) from None
        with contextlib.suppress(Unavailable):
            return SocketEndpoint(home.socket(API_SOCKET)).open()
        if os.path.exists(home.membership):
            return member_endpoint(home, read_membership(home)).open()
        record = read_json(home.controller_record) or {}
        elsewhere = is_elsewhere(home, record) and record.get("state") != "down"
        if elsewhere and is_slurms(record):
            try:
                return owner_endpoint(home, record["addresses"]).open()
            except Unavailable:
                if may_still_run(record):
                    raise
        elif elsewhere:
            if record.get("addresses"):
                return owner_endpoint(home, record["addresses"]).open()
            raise Unavailable(
                f"the pool in {home.path} is on {record['host']}, and listens on no port\n"
                "Use it there, or start it with --listen. If that machine is gone, `hirsel up --take-over`."
            )
        deadline = time.monotonic() + _START_TIMEOUT
        while pid := lock_holder(home.daemon_lock):  # it is starting, or stopping
            with contextlib.suppress(Unavailable):
                return SocketEndpoint(home.socket(API_SOCKET)).open()
            if time.monotonic() > deadline:
                raise Unavailable(f"the pool's process {pid} does not answer; see {home.daemon_log}")
            time.sleep(0.02)
        if is_slurms(record := read_json(home.controller_record) or {}):
            if not may_still_run(record):
                raise BetweenAllocations(f"the pool in {home.path} has no allocation")
            if not is_ours(record):
                raise Unavailable(f"the controller in allocation {record['slurm']['job']} does not answer")
        if os.path.exists(home.shared_mark) and record.get("state") != "running":
            raise Unavailable(_SHARED_IS_DOWN)
        raise NotRunning(f"no pool is running in {home.path}; `hirsel up` starts one")

    def fate(self) -> str | None:
        """Say why no controller runs: `down`, `crashed`, or `None` if someone else is to restart it."""
        if self.home is None or not (record := read_json(self.home.controller_record)):
            return "down" if self.home else None
        supervised = (read_json(self.home.daemon_options) or {}).get("foreground")
        return {"down": "down", "running": None if supervised else "crashed"}.get(record.get("state", ""))
