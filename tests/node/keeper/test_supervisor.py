"""The supervisor acts on processes only through its driver, and asks it about all ranks at once."""

import os
from signal import SIGCONT, SIGKILL, SIGTERM

import pytest

from hirsel.model.messages import Start
from hirsel.model.records import StopRequest
from hirsel.node.keeper.rank import Leader, Rank
from hirsel.node.keeper.savers import Savers
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock


class RecordingDriver:
    def __init__(self):
        self.listings, self.signals, self.released, self.exited = 0, {}, [], []

    def processes(self, ranks, running):
        self.listings += 1
        return {rank: set() if rank.status else {rank.leader.pid} for rank in ranks}

    def signal(self, rank, pids, number):
        self.signals.setdefault(rank.key[0], []).append(number)

    def release(self, rank):
        self.released.append(rank)

    def wait4(self, pid, _):
        found = next((each for each in self.exited if pid in (-1, each)), 0)
        self.exited = [each for each in self.exited if each != found]
        return found, 0, None


@pytest.fixture
def driver(monkeypatch):
    driver = RecordingDriver()
    monkeypatch.setattr(os, "wait4", driver.wait4)
    return driver


def supervising(count, driver, folder):
    """Each rank's ticket is also its pid."""
    supervisor = Supervisor(driver, Savers(str(folder / "savers")))
    start = Start(job=1, name="job", grant=1, tasks=[], places={})
    for ticket in range(1, count + 1):
        leader = Leader(ticket, 0, ticket, None)
        supervisor.add(Rank((ticket, 0), start, leader, clock(), None, time_limit=None, grace=60))
    return supervisor


def cancel(supervisor, ticket, grace=60):
    supervisor.stop(supervisor.of_ticket(ticket), StopRequest("cancel", "it was cancelled", grace))


def test_many_stops_cost_one_listing_and_so_do_their_exits(driver, tmp_path):
    supervisor, tickets = supervising(100, driver, tmp_path), range(1, 100)

    for ticket in tickets:
        cancel(supervisor, ticket)

    assert supervisor.next_deadline() <= clock() and supervisor.step() == []
    assert (driver.listings, driver.signals) == (1, {ticket: [SIGTERM, SIGCONT] for ticket in tickets})
    driver.exited += tickets
    assert supervisor.step() == driver.released and len(driver.released) == 99
    assert driver.listings == 2 and supervisor.running == supervisor.of_ticket(100)


def test_the_shorter_of_two_grace_times_holds(driver, tmp_path):
    supervisor = supervising(1, driver, tmp_path)

    cancel(supervisor, 1, grace=0)
    cancel(supervisor, 1)
    supervisor.step()

    assert driver.signals == {1: [SIGKILL]}


def test_a_rank_that_exited_before_it_was_stopped_keeps_its_own_status(driver, tmp_path):
    supervisor = supervising(1, driver, tmp_path)
    driver.exited.append(1)

    cancel(supervisor, 1)

    [ended] = supervisor.step()
    assert ended.halt is None and not driver.signals
