"""This module passes the command's standard input on to a job."""

from __future__ import annotations

import binascii
import contextlib
import errno
import os
import select
import time

from hirsel.client.http import Connection
from hirsel.client.jobs import path_of
from hirsel.client.location import Location
from hirsel.model.errors import HirselError, Unavailable


def has_input() -> bool:
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))


class StdinForwarder:
    """This sends standard input on its own connection, which tells the controller that it is still there."""

    def __init__(self, location: Location, id: str) -> None:
        self._location, self._id = location, id
        self._offset, self._unsent, self._ended = 0, b"", False

    def run(self) -> None:
        while True:
            try:
                with contextlib.closing(Connection(self._location)) as connection:
                    while self._send(connection):
                        self._read(connection)
                return
            except Unavailable:
                time.sleep(0.2)
            except HirselError:
                return

    def _send(self, connection: Connection) -> bool:
        data = binascii.b2a_base64(self._unsent, newline=False).decode()
        body = {"offset": self._offset, "data": data, "last": self._ended}
        taken = connection.request("POST", path_of(self._id) + "/stdin", body, None)["offset"]
        self._offset, self._unsent = self._offset + len(self._unsent), b""
        return taken is not None and not self._ended

    def _read(self, connection: Connection) -> None:
        if 0 not in select.select([0, connection.socket.fileno()], [], [])[0]:
            raise Unavailable("the controller hung up")
        try:
            self._unsent = os.read(0, 2**19)
            self._ended = not self._unsent
        except OSError as error:
            self._ended = error.errno not in (errno.EIO, errno.EAGAIN)
            time.sleep(0.2)  # in the background, what is typed is for the shell
