"""Joins many nodes to a pool from one process, which spares them an import of Dask each.

Each is the real thing: its own home and certificate, a Dask worker over TLS, an agent, a keeper, and
a probe that reads 8 simulated cards. It prints a line when all are in, and stops when its input ends.

Usage: python benchmarks/many_nodes.py FOLDER COUNT < INVITATION
"""

from __future__ import annotations

import asyncio
import logging
import resource
import sys

from hirsel.config.settings import load_settings
from hirsel.daemon.enrolment import enrol
from hirsel.daemon.local_node import LocalNode
from hirsel.daemon.readiness import Starter
from hirsel.daemon.worker_node import WorkerNode
from hirsel.home.files import write_file
from hirsel.home.layout import Home
from hirsel.transport.dask_servers import configure
from hirsel.trust.invitation import Invitation, parse_invitation


class Arrival(Starter):
    def __init__(self) -> None:
        self.foreground = self.patient = False
        self.joined = asyncio.Event()

    def ready(self) -> None:
        self.joined.set()


def end_of_input() -> asyncio.Event:
    """Nothing follows the invitation, so the input is ready only at its end."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, lambda: (loop.remove_reader(0), ended.set()))
    return ended


async def run(folder: str, count: int, invitation: Invitation) -> None:
    configure("many", folder)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    logging.getLogger("hirsel.daemon.worker_node").setLevel(logging.ERROR)  # the pool goes down before them
    machines, tasks = [], []
    dismissed = end_of_input()
    try:
        for number in range(count):
            if dismissed.is_set():
                return
            home, flags = Home(f"{folder}/{number}"), {"name": f"n{number}", "simulate": "a100-80gb:8"}
            enrol(home, invitation, flags)
            write_file(home.daemon_lock, b"")
            machines.append(LocalNode(home, load_settings(flags), flags, arrival := Arrival()))
            tasks.append(asyncio.create_task(WorkerNode(machines[-1]).serve()))
            await asyncio.wait_for(arrival.joined.wait(), 60)
        print("joined", flush=True)
        await dismissed.wait()
    finally:
        for machine in machines:
            machine.stopping.set()
        await asyncio.gather(*tasks)
        for machine in machines:
            await machine.release()
            machine.probe.close()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(run(sys.argv[1], int(sys.argv[2]), parse_invitation(sys.stdin.readline())))
