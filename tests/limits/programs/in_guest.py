"""Runs jobs under real keepers and a real watchdog, with no controller, and prints what came of them.

Usage: in_guest.py SCENE
"""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import msgspec

from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders, make_socket_folder, node_id
from hirsel.model import messages as m
from hirsel.model.channels import Close, Execute, Process
from hirsel.model.jobs.spec import Command
from hirsel.model.records import NodeInfo, Placement, StopRequest
from hirsel.model.units import GIB, MIB
from hirsel.node import keeper_client
from hirsel.node.keeper.cgroup_tree import remove_trees
from hirsel.node.keeper.cgroups import cgroup_of
from hirsel.node.keeper_router import Keepers
from hirsel.node.launch.protocol import Launch, RankSetup
from hirsel.node.usage.watchdog import Watchdog

EAT = [sys.executable, "-S", str(Path(__file__).with_name("eat.py"))]
SLEEP = ["sleep", "600"]
keeper_client._CONNECT_TIMEOUT = 300  # an emulated CPU, on a host that may be loaded


class Node:
    def __init__(self, name, mem_overrun):
        self.home = Home(f"/tmp/{name}")
        make_folders(self.home)
        make_socket_folder(self.home)
        info = NodeInfo(id="n", name="guest", millicpus=8000, memory_bytes=GIB, mem_overrun=mem_overrun)
        self.keepers = Keepers(self.home)
        self.watchdog = Watchdog(info, self.keepers, 0.5)
        self.pids, self.exits, self.tasks = {}, {}, []

    async def relay(self):
        while True:
            for report in self.watchdog.note(await self.keepers.receive()):
                if isinstance(report, m.Started):
                    self.pids[report.ticket] = report.pid
                elif isinstance(report, m.Ended):
                    self.exits[report.ticket] = report.exit

    async def until(self, check):
        while not (value := check()):
            await asyncio.sleep(0.2)
        return value

    async def start(self, argv, mib=0, cpus=1, user=None):
        ticket = len(self.pids) + 1
        start = m.Start(
            job=ticket,
            name="job",
            grant=ticket,
            tasks=[m.TaskOrder(ticket, 0, 1)],
            places={0: Placement("n", cpus * 1000, mib * MIB)},
            command=Command(argv=tuple(map(os.fsencode, argv)), cwd=b"/tmp", env={}, user=user),
        )
        setups = {0: RankSetup({b"PATH": b"/usr/bin:/bin"})}
        self.watchdog.set_limits(start, setups)
        self.keepers.send([Launch(start, setups)])
        await self.until(lambda: ticket in self.pids or ticket in self.exits)
        assert ticket in self.pids, self.exits
        return ticket

    async def use(self, ticket, check):
        found = await self.until(lambda: [u for u in self.watchdog.usage if u.ticket == ticket and check(u)])
        return msgspec.structs.asdict(found[0])

    async def exit(self, ticket):
        return await self.until(lambda: self.exits.get(ticket))

    def settings(self, ticket):
        folder = Path(cgroup_of(self.pids[ticket]))
        names = ("cpu.weight", "pids.max", "memory.max", "../cpu.weight")
        return {name: (folder / name).read_text().strip() for name in names} | {"path": str(folder)}


@contextlib.asynccontextmanager
async def running(name, mem_overrun):
    node = Node(name, mem_overrun)
    await node.keepers.open()
    tasks = [asyncio.create_task(each) for each in (node.relay(), node.watchdog.run())]
    yield node
    node.keepers.send([m.Stop(ticket, StopRequest("cancel", "")) for ticket in node.pids])
    await node.until(lambda: node.exits.keys() == node.pids.keys())
    for task in tasks:
        task.cancel()
    await node.keepers.dismiss()
    await node.until(lambda: not node.keepers.any_runs())
    await asyncio.sleep(0.5)
    remove_trees(node_id(node.home))


async def protect():
    async with running("protect", "protect") as node:
        small, large = await node.start(SLEEP, 50), await node.start(SLEEP, cpus=4, user="nobody")
        forked = await node.start([*EAT, "40", "fork"], mib=100)
        reader = await node.start(["sh", "-c", f"cat {sys.argv[2]} >/dev/null; sleep 600 & sleep 600"], 10)
        busy = await node.start(["sh", "-c", "while :; do :; done"], 10)
        seen = {"busy": await node.use(busy, lambda use: use.millicpus)}
        node.keepers.send([m.Stop(busy, StopRequest("cancel", ""))])
        seen["forked"] = await node.use(forked, lambda use: use.processes == 5)
        seen["reader"] = await node.use(reader, lambda use: use.processes == 3)
        seen["charged"] = int(Path(cgroup_of(node.pids[reader]), "memory.current").read_text())
        seen |= {"small": node.settings(small), "large": node.settings(large)}
        seen["hog"] = await node.exit(await node.start(["tail", "/dev/zero"], mib=20, user="nobody"))
        seen["slow_hog"] = await node.exit(await node.start([*EAT, "1000", "stubborn"], mib=20))
        return seen | {"ended": sorted(node.exits.keys() & {small, large, forked, reader})}


async def stop():
    async with running("stop", "stop") as node:
        within, without = await node.start(SLEEP, 50), await node.start(SLEEP)
        seen = {"within": node.settings(within), "without": node.settings(without)}
        seen["over"] = await node.exit(await node.start(["sh", "-c", "tail /dev/zero; sleep 600"], mib=40))
        seen["killed"] = await node.exit(await node.start(["sh", "-c", "kill -9 $$"], mib=40))
        entered = await node.start(SLEEP, 40)
        hog = Execute(argv=(b"tail", b"/dev/zero"), processes=[Process()])
        node.keepers.send([m.AskChannel(1, entered, 0, "hog", hog, None, None)])
        seen["entered"] = await node.exit(entered)
        node.keepers.send([m.AskChannel(2, entered, 0, "hog", Close(), None, None)])
        if unit := os.environ.get("UNIT"):  # as systemd does when it starts the service again
            Path(unit, "cgroup.procs").write_text("0")
        return seen | {"ended": sorted(node.exits.keys() & {within, without})}


scene = {"protect": protect, "stop": stop}[sys.argv[1]]
print(json.dumps(msgspec.to_builtins(asyncio.run(asyncio.wait_for(scene(), 400)))))
