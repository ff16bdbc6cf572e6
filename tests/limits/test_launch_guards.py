"""An allocation's RAM stops no job, and a slow directory server holds up no node."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.records import NodeInfo
from hirsel.model.units import GIB
from hirsel.node import keeper_router
from hirsel.node.launch.protocol import Launch
from hirsel.node.usage.policy import Headroom
from hirsel.node.usage.watchdog import Watchdog


@pytest.mark.parametrize(
    ("allocation", "free", "stopped"), [(False, 32, True), (True, 32, False), (True, 1.5, True)]
)
def test_in_an_allocation_only_a_real_shortage_stops_a_job(monkeypatch, allocation, free, stopped):
    monkeypatch.setenv("SLURM_JOB_ID", "7") if allocation else monkeypatch.delenv("SLURM_JOB_ID", False)
    orders = []
    keepers = SimpleNamespace(connected=True, send=orders.extend)
    watchdog = Watchdog(NodeInfo(id="n", name="n", millicpus=1000, memory_bytes=GIB), keepers, 2)
    rank = SimpleNamespace(ticket=1, job=1, memory_bytes=0, grace=5.0)
    watchdog._ranks[1, 0] = SimpleNamespace(rank=rank, ram=8 * GIB)

    watchdog._enforce(Headroom(int(free * GIB), 64 * GIB), watchdog._unused())

    assert bool(orders) == stopped


def test_an_account_is_looked_up_aside_and_orders_keep_their_order(monkeypatch, tmp_path):
    answer, delivered = threading.Event(), []

    def account_of(name):
        assert threading.current_thread() is not threading.main_thread()
        answer.wait()
        raise HirselError("she has gone")

    def launch(ticket):
        command, task = SimpleNamespace(user="ada"), SimpleNamespace(ticket=ticket)
        return Launch(SimpleNamespace(command=command, tasks=[task], places={0: None}), {})

    async def run():
        keepers = keeper_router.Keepers(Home(str(tmp_path)))
        keeper = keeper_router._Connection(SimpleNamespace(send=delivered.extend), "ada")
        keepers._users["ada"] = keeper
        keepers.send(first := [launch(1), m.Retime(1, 5.0, 1.0)])
        await keeper.check
        assert delivered == first

        answer.set()
        await keeper.lookup
        monkeypatch.setattr(keeper_router, "_ACCOUNT_TIMEOUT", None)
        keepers.send([launch(2), again := launch(1)])
        (refusal,) = await keepers.receive()
        assert (refusal.ticket, refusal.exit.problem, delivered[2:]) == (2, "she has gone", [again])

    monkeypatch.setattr(keeper_router, "account_of", account_of)
    monkeypatch.setattr(keeper_router, "_ACCOUNT_TIMEOUT", 0.01)
    monkeypatch.setattr(keeper_router, "_ACCOUNT_FRESH", -1)
    try:
        asyncio.run(run())
    finally:
        answer.set()
