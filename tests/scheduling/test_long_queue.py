"""A pass skips the jobs that cannot fit, and decides just as it would by trying each."""

import copy
import random

import pytest

from hirsel.devices.simulated.cards import new_card
from hirsel.devices.simulated.models import parse_cards
from hirsel.model.errors import BadRequest
from hirsel.model.messages import Ended, Start, Started
from hirsel.model.offerings import parse_offering
from hirsel.model.records import Exit
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.dispatch import cycle
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, sent, started, submitted


@pytest.mark.parametrize("limits", [{}, {"time": "1h"}])
@pytest.mark.parametrize("running", ["16GB", "10GB"], ids=["card is full", "rest is held"])
def test_an_unrelated_job_costs_as_many_placements_however_many_sizes_wait(running, limits, monkeypatch):
    def placements(sizes):
        core, calls = SchedulerCore(), []
        core.handle(events.Joined(node(cards=[gib(16)])), 0.0)
        core.handle(submitted(1, gpu=running, **limits), 0.0)
        core.handle(submitted(2, gpu="16GB", **limits), 0.0)
        for job in range(3, 3 + sizes):
            core.handle(submitted(job, gpu=f"{1000 + job}MB", **limits), 1.0)
        place = core.state.packer.place
        monkeypatch.setattr(core.state.packer, "place", lambda *args: calls.append(args) or place(*args))
        assert started(core.handle(submitted(1000), 2.0)) == [1000]
        return len(calls)

    assert placements(20) == placements(200) < 20


def decisions(seed):
    dice, core, running, made = random.Random(seed), SchedulerCore(), [], []
    mig = [new_card(*each, 0, "") for each in parse_cards("a100-40gb+mig")] * (seed % 3 == 0)
    for hello in (node("a", [gib(16), gib(40)], cpus=8), node("b", [gib(24), *mig], cpus=6, mem=gib(32))):
        core.handle(events.Joined(hello), 0.0)
    for job in range(1, 90):
        now = job * 20.0
        if running and dice.random() < 0.25:
            name, ticket = running.pop(dice.randrange(len(running)))
            event = events.Reported(
                name, [Started(ticket, 0, 1, now), Ended(ticket, 0, Exit(at=now, code=0))]
            )
        else:
            options = (
                {"gpu": f"{dice.randrange(3000, 30000)}MB"} if dice.random() < 0.8 else {"mem": f"{job}00MB"}
            )
            options |= {"time": dice.choice(["5m", "20m", "2h"])} if dice.random() < seed % 4 / 3 else {}
            options |= {"cpus": dice.choice([1, 1, 3]), "preemptible": seed % 5 == 0 and dice.random() < 0.5}
            event = submitted(job, dice.choice(["ada", "ada", "bob"]), **options)
        try:
            orders = core.handle(event, now)
        except BadRequest:
            continue
        running += [(name, order.tasks[0].ticket) for name, order in sent(orders, Start)]
        made.append((orders, [(hold.job, hold.start, hold.places) for hold in core.state.plan.holds]))
    return made


@pytest.mark.parametrize("seed", range(6))
def test_skipping_changes_no_decision(seed, monkeypatch):
    skipping = decisions(seed)
    monkeypatch.setattr(cycle._Pass, "_must_all_wait", lambda *_: False)

    assert skipping == decisions(seed)


def test_asking_why_a_job_waits_changes_nothing():
    pool = pool_of(node(cards=[gib(16)] * 2))
    pool.handle(events.Offered("one", parse_offering("one", {"gpu": 1, "cap": 1})))
    for job in (1, 2):
        pool.handle(submitted(job, gpu="one"))
    pool.core.state.now += 100
    users = copy.deepcopy(pool.core.state.users)

    assert pool.why_waiting(2) == "the offering one has a cap of 1; held by job 1"
    assert pool.core.state.users == users
