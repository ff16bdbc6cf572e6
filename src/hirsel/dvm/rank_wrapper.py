"""`python -m hirsel.dvm.rank_wrapper`: what a DVM starts for each rank of `run_mpi`.

It fetches the command, runs it, and sends back its output and status. PRRTE's own forwarding loses the
output of short programs, and its environment would make a program load the wrong MPI.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
from typing import Any

from hirsel.dvm.wiring import wiring_of

CALL = "HIRSEL_DVM_CALL"
HEADER = struct.Struct(">BI")
"""A stream's number and the length of what follows, or `STATUS` and the exit status."""
STATUS = 0
_GRACE = 2.0


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # there is still a status to report
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    host, port, token = os.environ[CALL].split(" ")
    with socket.create_connection((host, int(port)), 60) as caller:
        caller.settimeout(None)
        caller.sendall(f"{token} {os.environ['PMIX_RANK']}\n".encode())
        status = _run(caller, json.loads(caller.makefile("rb").readline()))
        caller.sendall(HEADER.pack(STATUS, status))
        caller.recv(1)  # PRRTE may never report the end of a job whose ranks exit before all have started
    return status


def _run(caller: socket.socket, command: dict[str, Any]) -> int:
    env = {os.fsencode(name): os.fsencode(value) for name, value in command["env"].items()}
    try:
        rank = subprocess.Popen(
            command["argv"],
            cwd=command["cwd"],
            env=env | wiring_of(os.environb),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        text = os.fsencode(f"cannot start on {os.uname().nodename}: {error.filename}: {error.strerror}\n")
        caller.sendall(HEADER.pack(2, len(text)) + text)
        return 127 if isinstance(error, FileNotFoundError) and error.filename != command["cwd"] else 126
    assert rank.stdout and rank.stderr
    streams = {rank.stdout.fileno(): 1, rank.stderr.fileno(): 2}
    watched = [caller.fileno()]
    while True:
        ended = rank.poll() is not None
        ready = select.select([*streams, *watched], [], [], 0 if ended else 0.2 if streams else 0.005)[0]
        if ended and not ready:  # a process that it left behind may hold the pipes for ever
            return int(rank.returncode if rank.returncode >= 0 else 128 - rank.returncode)
        for descriptor in ready:
            if descriptor not in streams:  # the caller has given up, or gone
                watched.clear()
                os.killpg(0, signal.SIGTERM)
                signal.setitimer(signal.ITIMER_REAL, _GRACE)
            elif data := os.read(descriptor, 2**16):
                with contextlib.suppress(OSError):
                    caller.sendall(HEADER.pack(streams[descriptor], len(data)) + data)
            else:
                del streams[descriptor]


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    try:
        os._exit(main())
    finally:
        os.killpg(0, signal.SIGKILL)
