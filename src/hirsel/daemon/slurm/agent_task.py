"""`python -m hirsel.daemon.slurm.agent_task HOME`: the task that `srun` starts on each node of an allocation.

It joins the pool, and starts the agent again whenever that dies. Keeper and ranks stay its descendants,
so Slurm can always find them, and it is the last to leave.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

from hirsel.client.http import ask
from hirsel.client.launch import daemon_command, own_endpoint
from hirsel.daemon.enrolment import enrol
from hirsel.home.files import lock_holder, remove_file
from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders, remove_socket_folder
from hirsel.home.subreaper import become_subreaper, signal_pipe
from hirsel.model.errors import HirselError
from hirsel.model.units import MIB, parse_cpus, parse_size
from hirsel.node.keeper.processes import send_signal
from hirsel.slurm.allotments import Allotment, visible_cards
from hirsel.trust.invitation import parse_invitation

_QUICK_DEATHS = 5


def main(pool_home: Home) -> None:
    os.umask(0o077)
    become_subreaper()
    name = os.environ["SLURMD_NODENAME"]
    with open(0, "rb", buffering=0, closefd=False) as source:
        orders = json.loads(source.readline())
    flags = _agent_flags(name, Allotment(*orders["allotments"][name]), orders["flags"])
    home = Home(os.path.join(pool_home.nodes, name))
    make_folders(home)
    with contextlib.suppress(FileExistsError):  # a job finds its checkpoints whichever node it is on
        os.symlink(pool_home.checkpoints, home.checkpoints)
    enrol(home, parse_invitation(orders["invitation"]), flags)
    remove_file(home.daemon_options)  # they were another allocation's
    try:
        _keep_agent(home, flags)
    finally:
        _leave(home)


def _agent_flags(name: str, allotment: Allotment, given: dict[str, Any]) -> dict[str, Any]:
    cards = visible_cards(allotment, os.environ.get("CUDA_VISIBLE_DEVICES"), "simulate" in given)
    if cards is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = cards
    own = {key: value for key, value in given.items() if key != "listen"} | {"name": name}
    if "cpus" not in own or parse_cpus(own["cpus"], "--cpus") > 1000 * allotment.cpus:
        own["cpus"] = str(allotment.cpus)
    if allotment.memory_mib and (
        "mem" not in own or parse_size(own["mem"], "--mem") > allotment.memory_mib * MIB
    ):
        own["mem"] = f"{allotment.memory_mib}M"
    return own


def _keep_agent(home: Home, flags: dict[str, Any]) -> None:
    """Keep the agent running until a line or the end of standard input, or SIGTERM, says to stop."""
    woken = signal_pipe(signal.SIGTERM, signal.SIGCHLD, signal.SIGINT)
    command, deaths = daemon_command(home, {"flags": flags, "foreground": True}), 0
    while deaths < _QUICK_DEATHS:
        began = time.monotonic()
        with open(home.daemon_log, "ab") as log:
            agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while (status := agent.poll()) is None:
            if 0 in select.select([0, woken], [], [])[0] or signal.SIGTERM in os.read(woken, 4096):
                with contextlib.suppress(HirselError):
                    ask(own_endpoint(home), "POST", "/v1/down", {"force": True}, None)
                    agent.wait()
                agent.terminate()
                agent.wait()
                return
        if status == 0 and not lock_holder(home.keeper_lock):
            return
        deaths = deaths + 1 if status > 0 and time.monotonic() - began < 10 else 0
    raise HirselError(f"the agent does not start; see {home.daemon_log}")


def _leave(home: Home) -> None:
    if keeper := lock_holder(home.keeper_lock):
        send_signal([keeper], signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    remove_socket_folder(home)


if __name__ == "__main__":
    try:
        main(Home(sys.argv[1]))
    except HirselError as error:
        sys.exit(f"{os.uname().nodename}: {error}")
