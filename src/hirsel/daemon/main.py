"""This is the daemon's entry point. It detaches, takes its lock, and reports how the start went."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

from hirsel.daemon.own_log import RepeatFilter, rotate
from hirsel.daemon.readiness import Starter
from hirsel.home.files import try_lock
from hirsel.home.layout import Home, real_slurm_job
from hirsel.home.prepare import make_folders
from hirsel.model.errors import Conflict, HirselError
from hirsel.node.inheritance import in_allocation, raise_soft_limits, reset_to_machine_defaults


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
    logging.getLogger().handlers[0].addFilter(RepeatFilter())
    logging.getLogger("hirsel").setLevel(logging.INFO)
    if paths := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = ":".join(map(os.path.abspath, paths.split(":")))
    if "HIRSEL_SLURM_JOB_ID" in os.environ and not real_slurm_job(os.environ):  # it is no real allocation
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SLURMD_"))]:
            if name != "SLURM_CONF":
                del os.environ[name]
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
    rotate(path)
    with open(path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
