"""This program holds the jobs that use no GPU. Its argument names the one to run."""

from __future__ import annotations

import hashlib
import os
import signal
import socket
import sys
import time

from hirsel.selftest.programs.protocol import limit_lifetime, report

_CONNECT_TIMEOUT = 30.0


def hello() -> None:
    report("hello", job=os.environ.get("HIRSEL_JOB_ID"), node=os.environ.get("HIRSEL_NODE"))


def gang() -> None:
    """Meet the other rank where a framework would, and exchange rank numbers with it."""
    rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    with _accept(address) if rank == 0 else _connect(address) as peer:
        peer.sendall(bytes([rank]))
        report("met", rank=rank, peer=peer.recv(1)[0])


def _accept(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with socket.create_server(address, family=family) as server:
        return server.accept()[0]


def _connect(address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + _CONNECT_TIMEOUT
    while True:
        try:
            return socket.create_connection(address, _CONNECT_TIMEOUT)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def family() -> None:
    """Start a child in a session of its own, as a daemon does, and wait with it to be stopped."""
    if child := os.fork():
        report("family", pids=[os.getpid(), child])
    else:
        os.setsid()
        limit_lifetime()
    signal.pause()


def checkpoint() -> None:
    """The first attempt saves and crashes, and the second resumes."""
    import numpy

    from hirsel.checkpoint import Checkpointer

    values = numpy.zeros(2**16)
    with Checkpointer({"values": values}, every=2, comm=False) as checkpoints:
        if os.environ["HIRSEL_ATTEMPT"] != "1":
            resumed = checkpoints.maybe_resume()
            report("resumed", steps=resumed.step if resumed else 0, digest=_digest(values.tobytes()))
            return
        for step in checkpoints.steps(3):
            if step == 2:
                checkpoints.wait()
                report("saved", steps=step, digest=_digest(values.tobytes()))
                os._exit(1)
            values += numpy.random.default_rng().random(values.shape)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def caps() -> None:
    """Report the share and its cap. CuPy's variable is the one that gives the cap in bytes."""
    share, cap = (int(os.environ[name]) for name in ("HIRSEL_GPU_MEMORY", "CUPY_GPU_MEMORY_LIMIT"))
    report("caps", share_bytes=share, cap_bytes=cap)


def wait() -> None:
    sys.stdin.read()


if __name__ == "__main__":
    limit_lifetime()
    {job.__name__: job for job in (hello, gang, family, checkpoint, caps, wait)}[sys.argv[1]]()
