"""This module is a client's end of a channel, which is a stream of bytes into a running job."""

from __future__ import annotations

import binascii
import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from hirsel.client.jobs import path_of
from hirsel.client.line import LONG_POLL, Line, is_unknown_route
from hirsel.model.errors import Conflict, HirselError, NotFound

CHUNK = 2**19
"""One write carries this much at most."""
_CLOSE_TIMEOUT = 5.0


class Event(NamedTuple):
    """This is some output of one of a channel's processes. With no `data` it is that process's end."""

    process: int
    stream: int = 1
    data: bytes = b""
    exit_code: int | None = None
    signal: int | None = None
    problem: str | None = None


class Channel:
    """One thread may read a channel while another writes. Both outlast a restart of the controller."""

    def __init__(self, line: Line, job: str, id: str) -> None:
        self._line, self._path, self._id = line, path_of(job) + "/channel/", id
        self._offset = 0

    @classmethod
    def open(cls, line: Line, job: str, verb: str, fields: dict[str, Any]) -> Channel:
        try:
            answer = line.persist("POST", f"{path_of(job)}/{verb}", fields | {"token": os.urandom(8).hex()})
        except NotFound as error:
            if is_unknown_route(error):
                raise Conflict(
                    "the pool's controller is of an earlier release, which cannot reach into a job"
                ) from None
            raise
        return cls(line, job, answer["channel"])

    def events(self) -> Iterator[Event]:
        """Yield what comes, until nothing more will."""
        body = {"channel": self._id, "wait": LONG_POLL}
        while True:
            answer = self._line.persist("POST", self._path + "read", body)
            for event in answer["events"]:
                # The controller may since have been upgraded, and have more to say.
                known: dict[str, Any] = {name: event[name] for name in Event._fields if name in event}
                known["data"] = binascii.a2b_base64(event.get("data", ""))
                yield Event(**known)
            if answer["done"]:
                return
            body["cursor"] = answer["cursor"]

    def write(self, data: bytes, last: bool = False) -> bool:
        """Wait until the data has been taken, and say whether more would be. `last` ends the input."""
        for at in range(0, len(data) or 1, CHUNK):
            chunk, ends = data[at : at + CHUNK], last and at + CHUNK >= len(data)
            body = {"channel": self._id, "offset": self._offset, "last": ends, "wait": LONG_POLL}
            body["data"] = binascii.b2a_base64(chunk, newline=False).decode()
            self._offset += len(chunk)
            while (taken := self._line.persist("POST", self._path + "write", body)["offset"]) is not None:
                if taken >= self._offset and not ends:
                    break
            else:
                return False
        return True

    def resize(self, size: tuple[int, int]) -> None:
        self._line.persist("POST", self._path + "control", {"channel": self._id, "size": size})

    def signal(self, number: int, passed_on: bool = False) -> None:
        body = {"channel": self._id, "signal": number, "passed_on": passed_on}
        self._line.request("POST", self._path + "control", body)

    def close(self) -> None:
        """End whatever it leads to. If the pool cannot be told, it does so once this client has gone."""
        with contextlib.suppress(HirselError):
            self._line.request("POST", self._path + "close", {"channel": self._id}, _CLOSE_TIMEOUT)
