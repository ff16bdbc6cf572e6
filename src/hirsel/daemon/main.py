"""The daemon as a process: it detaches, takes its lock, and tells its starter how the start went."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

from hirsel.home.files import try_lock
from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders
from hirsel.model.errors import Conflict, HirselError
from hirsel.node.inheritance import in_allocation, raise_soft_limits, reset_to_machine_defaults

_LONGEST_LOG = 10 * 2**20


class Starter:
    """Whoever waits to hear that the daemon is ready: through a pipe, or on the terminal."""

    def __init__(self, foreground: bool, patient: bool) -> None:
        self.foreground = foreground
        self.patient = patient or foreground
        """A joined node is ready even while its controller cannot be reached."""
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
            import socket

            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notice:
                notice.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)


def main(home: Home, request: dict[str, Any]) -> NoReturn:
    starter = Starter(bool(request.get("foreground")), bool(request.get("patient")))
    if not starter.foreground and os.fork():  # so that it is nobody's child, and no session's leader
        os._exit(0)
    status = 0
    try:
        _run(home, request, starter)
    except HirselError as error:
        status = error.exit_status
        _complain(f"hirsel: {error}")
        starter.tell({"error": error.code, "message": str(error)})
    except Exception as error:
        status = HirselError.exit_status
        _complain(traceback.format_exc())
        starter.tell(
            {"error": "failed", "message": f"the pool did not start: {error}; see {home.daemon_log}"}
        )
    os._exit(status)  # all is on disk, and a thread stuck on a dead mount must not keep the lock


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _run(home: Home, request: dict[str, Any], starter: Starter) -> None:
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    make_folders(home)
    if try_lock(home.daemon_lock) is None:
        if starter.foreground:
            raise Conflict(f"Hirsel already runs in {home.path}; `hirsel down` stops it")
        starter.tell({"busy": True})
        return
    if not starter.foreground:
        _log_to(home.daemon_log)
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s %(levelname)s %(message)s")
    logging.getLogger("hirsel").setLevel(logging.INFO)
    if paths := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = ":".join(map(os.path.abspath, paths.split(":")))
    os.chdir("/")
    if "flags" in request:  # it is `hirsel up` or `hirsel join`, which offers the cores that it was given
        request["cores"] = len(os.sched_getaffinity(0))
    if starter.foreground or in_allocation():  # a service manager or a batch system chose them on purpose
        raise_soft_limits()
    else:
        reset_to_machine_defaults()

    from hirsel.daemon.start import start

    start(home, request, starter)


def _log_to(path: str) -> None:
    if os.path.exists(path) and os.path.getsize(path) > _LONGEST_LOG:
        os.replace(path, path + ".1")
    with open(path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
