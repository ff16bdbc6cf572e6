"""`python -m hirsel.dvm.daemon_wrapper SCRATCH COMMAND...`: runs a daemon while its own parent lives.

Its standard input is a pipe that closes when the parent goes, even by `kill -9`. It then ends the daemon
and all that the daemon started, and deletes SCRATCH.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import psutil

from hirsel.dvm.prrte import LOG_FILE, last_words
from hirsel.home.subreaper import become_subreaper, signal_pipe

_GRACE = 3.0


def main(scratch: str, command: list[str]) -> None:
    become_subreaper()
    woken = signal_pipe(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
    log = os.path.join(scratch, LOG_FILE)
    try:
        with open(log, "ab") as file:
            daemon = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=scratch
            )
        while daemon.poll() is None and 0 not in select.select([0, woken], [], [])[0]:
            if set(os.read(woken, 4096)) != {signal.SIGCHLD}:
                break
        with contextlib.suppress(OSError):
            os.write(1, last_words(log).encode())
        daemon.terminate()  # it then ends its ranks and the other daemons in good order
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(_GRACE)
        _end_descendants()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _end_descendants() -> None:
    deadline = time.monotonic() + _GRACE
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=0.1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
