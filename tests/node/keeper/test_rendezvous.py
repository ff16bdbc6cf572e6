"""A gang whose ranks never meet is warned, and one whose ranks do is not."""

import importlib.util
import os
import socket
from types import SimpleNamespace

from hirsel.model.messages import Start, Warned
from hirsel.node.keeper import rendezvous
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.rendezvous import NEVER_MET, RendezvousWatch
from hirsel.node.keeper.spawn import free_port
from rigs.needs import need
from rigs.pools import PYTHON


class OnlyRank:
    """A driver whose ranks have these processes."""

    def __init__(self):
        self.pids = set()

    def processes(self, ranks, running):
        return dict.fromkeys(ranks, self.pids)


def watched(monkeypatch):
    time = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rendezvous, "clock", lambda: time.now)
    rank = Rank.__new__(Rank)
    rank.key, rank.start = (7, 0), Start(job=1, name="", grant=7, tasks=[], places={})
    rank.began = rank.frozen_for = 0.0
    rank.warning = rank.halt = None
    watch = RendezvousWatch(driver := OnlyRank())
    watch.watch(rank, port := free_port(()))
    return time, watch, rank, driver, port


def test_the_warning_comes_after_a_minute_and_is_taken_back_if_rank_0_then_listens(monkeypatch):
    time, watch, rank, driver, _ = watched(monkeypatch)

    time.now = 30
    assert watch.step([rank]) == []
    time.now = 61
    assert watch.step([rank]) == [Warned(7, NEVER_MET)]
    time.now, driver.pids = 100, {os.getpid()}
    with socket.create_server(("127.0.0.1", 0)):
        assert watch.step([rank]) == [Warned(7, "")]
    assert watch.next_deadline() == float("inf")


def test_a_meeting_that_was_over_between_two_looks_still_counts(monkeypatch):
    time, watch, rank, _, port = watched(monkeypatch)
    with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(("127.0.0.1", port)):
        server.accept()[0].close()

    time.now = 61
    assert watch.step([rank]) == []


def test_only_the_pytorch_gang_that_makes_no_process_group_is_warned(home):
    need(importlib.util.find_spec("torch"), "needs PyTorch")
    home.hirsel("up", "--cpus", "2")
    meets = (
        "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
    )

    assert (
        "warning: its ranks never met" in home.hirsel("run", "-n", "2", PYTHON, "-c", "import torch").stderr
    )
    assert "never met" not in home.hirsel("run", "-n", "2", PYTHON, "-c", meets).stderr
    assert [job["warnings"] for job in home.json("jobs", "--all")] == [[NEVER_MET], []]
