"""This module tells whoever started the daemon how the start went."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
from typing import Any


class Starter:
    """The channel to whoever waits for the daemon to be ready: a pipe, the terminal or systemd."""

    def __init__(self, foreground: bool, patient: bool) -> None:
        self.foreground = foreground
        self.patient = patient or foreground
        """If this is set, a joined node is ready even while its controller cannot be reached."""
        self._pipe = None if foreground else os.dup(1)

    def tell(self, outcome: dict[str, Any]) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):  # it may have been interrupted
                os.write(self._pipe, b"\n" + json.dumps(outcome).encode())
            os.close(self._pipe)
            self._pipe = None

    def ready(self) -> None:
        logging.getLogger("hirsel").info("ready, as process %d", os.getpid())
        self.tell({"ready": True})
        if address := os.environ.get("NOTIFY_SOCKET") if self.foreground else None:  # systemd's Type=notify
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notice:
                notice.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
