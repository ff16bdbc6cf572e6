"""A pass skips the jobs that cannot fit, and decides just as it would by trying each."""

import copy
import random

import pytest

from hirsel.devices.simulated.cards import new_card
from hirsel.devices.simulated.models import parse_cards
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.messages import Ended, Start, Started
from hirsel.model.offerings import parse_offering
from hirsel.model.quotas import Quota
from hirsel.model.records import Exit, Maintenance
from hirsel.model.reservations import Reservation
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


def quota(user, cards):
    return events.QuotaSet(user, Quota(user, int(cards * 1000)))


def offering(**fields):
    return events.Offered("part", parse_offering("part", fields))


@pytest.mark.parametrize(
    ("setting", "running", "waiting", "reason"),
    [
        (quota("ada", 8), {}, {}, "needs "),
        (quota("ada", 1), {}, {}, "it would pass the quota of ada"),
        (quota("ada", 1), {}, {"preemptible": True}, "needs "),
        (offering(gpu="16GB", cap=5), {"gpu": "part"}, {"gpu": "part"}, "needs "),
        (offering(gpu="16GB", cap=1), {"gpu": "part"}, {"gpu": "part"}, "job 2, ahead of it, waits"),
        (submitted(900, "bob", preemptible=True), {}, {}, "needs "),
        (offering(gpu=1), {"preemptible": True}, {}, "needs "),
    ],
    ids=["within quota", "at quota", "beyond quota", "within cap", "at cap", "useless victim", "evicting"],
)
def test_quotas_caps_and_victims_do_not_make_a_pass_try_each_size(
    setting, running, waiting, reason, monkeypatch
):
    def tried(sizes):
        core, jobs, key = SchedulerCore(), [], cycle._Pass._key
        core.handle(events.Joined(node(cards=[gib(16)])), 0.0)
        core.handle(setting, 0.0)
        core.handle(submitted(1, **{"gpu": "16GB"} | running), 0.0)
        for job in range(2, 2 + sizes):
            core.handle(submitted(job, **{"gpu": f"{9000 + job}MB", "mem": f"{job}0MB"} | waiting), 1.0)
        with monkeypatch.context() as patch:
            patch.setattr(cycle._Pass, "_key", lambda self, job: jobs.append(job) or key(self, job))
            assert started(core.handle(submitted(1000), 2.0)) == [1000]
        assert core.why_waiting(sizes).startswith(reason)
        return len(jobs)

    assert tried(20) == tried(60)


def test_a_job_that_has_become_too_late_does_not_hide_a_smaller_one():
    pool = pool_of(node(cpus=8))
    pool.handle(events.DeadlineSet(pool.now + 4000))
    pool.handle(submitted(1, "eve", cpus=6, time="50m"))
    pool.handle(submitted(2, "eve", cpus=2))
    pool.handle(submitted(3, "bob", cpus=8, time="5m"))
    pool.handle(submitted(4, "ada", cpus=8, time="1h", priority=-1))
    pool.handle(submitted(5, "ada", cpus=2, time="5m", priority=-2))

    assert started(pool.finish(2, seconds=500)) == [5]


def test_a_job_is_not_said_to_wait_behind_a_gang_that_is_behind_it():
    pool = pool_of(node(cards=[gib(16)] * 3))
    pool.handle(offering(gpu=1, cap=2))
    pool.handle(submitted(1, gpu="part"))
    pool.handle(submitted(2, gpu=2))
    pool.handle(submitted(3, gpu="part", time="1m"))
    pool.handle(submitted(4, gpu="part", ranks=2, time="1h"))
    pool.handle(submitted(5, gpu="part"))

    assert pool.why_waiting(3).startswith("needs ")
    assert pool.why_waiting(5) == "job 4, ahead of it, waits for the cap of part"


@pytest.mark.parametrize("waiting", [{}, {"preemptible": True}, {"reservation": 2}, {"begin": 9000}], ids=str)
@pytest.mark.parametrize("closure", ["reservation", "maintenance"])
def test_closures_do_not_make_a_pass_try_each_size(closure, waiting, monkeypatch):
    def tried(sizes):
        pool, jobs, key = pool_of(node("a", cards=[gib(16)]), node("b")), [], cycle._Pass._key
        pool.reserve(1, 8000, 9000)
        pool.reserve(1, 0 if closure == "reservation" else 4000, 5000)
        if closure == "maintenance":
            pool.drain("a", at=3000)
        elif "reservation" in waiting:
            pool.handle(submitted(900, gpu=1, reservation=2))
        for job in range(1, sizes):
            pool.core.handle(submitted(job, gpu=f"{9000 + job}MB", **waiting), pool.now)
        with monkeypatch.context() as patch:
            patch.setattr(cycle._Pass, "_key", lambda self, job: jobs.append(job) or key(self, job))
            assert started(pool.core.handle(submitted(1000), pool.now)) == [1000]
        return len(jobs)

    assert tried(20) == tried(60)


def closing(dice, id, now):
    """A reservation, or now and then maintenance."""
    start = now + dice.choice([0, 90, 600, 3000])
    if dice.random() < 0.2:
        return events.Drained("b", True, Maintenance(start, start + 200))
    needs = ResourceRequest(gpu=GpuRequest(), millicpus=0)
    return events.Reserved(
        Reservation(id=id, made_by="ada", users=(), needs=needs, start=start, end=start + 400)
    )


def decisions(seed):
    dice, core, running, made = random.Random(seed), SchedulerCore(), [], []
    mig = [new_card(*each, 0, "") for each in parse_cards("a100-40gb+mig")] * (seed % 3 == 0)
    for hello in (node("a", [gib(16), gib(40)], cpus=8), node("b", [gib(24), *mig], cpus=6, mem=gib(32))):
        core.handle(events.Joined(hello), 0.0)
    limited, booking = 6 <= seed < 12, seed >= 12
    if limited:
        core.handle(quota("ada", dice.choice([1, 1.5, 2, 8])), 0.0)
        core.handle(offering(gpu="9GB", cap=dice.choice([1, 3, 9])), 0.0)
    for job in range(1, 90):
        now = job * 20.0
        if running and dice.random() < 0.25:
            name, ticket = running.pop(dice.randrange(len(running)))
            event = events.Reported(
                name, [Started(ticket, 0, 1, now), Ended(ticket, 0, Exit(at=now, code=0))]
            )
        elif booking and job % 8 == 1:
            event = closing(dice, job, now)
        else:
            options = (
                {"gpu": f"{dice.randrange(3000, 30000)}MB"} if dice.random() < 0.8 else {"mem": f"{job}00MB"}
            )
            options |= {"time": dice.choice(["5m", "20m", "2h"])} if dice.random() < seed % 4 / 3 else {}
            options |= {"cpus": dice.choice([1, 1, 3]), "preemptible": seed % 5 == 0 and dice.random() < 0.5}
            if seed >= 30 and "gpu" in options:  # the least share and the least RAM are different jobs'
                options["mem"] = f"{31000 - int(options['gpu'][:-2])}MB"
            user = dice.choice(["ada", "ada", "bob"])
            if limited and seed % 2:
                options |= {"preemptible": dice.random() < 0.3}
            if limited and (user == "bob" or seed % 3 == 1) and dice.random() < 0.5:
                options |= {"gpu": "part", "mem": f"{job}00MB"}
            if core.state.calendar.reservations and dice.random() < 0.2:
                options |= {"reservation": max(core.state.calendar.reservations)}
            event = submitted(job, user, **options)
        try:
            orders = core.handle(event, now)
        except BadRequest:
            continue
        running += [(name, order.tasks[0].ticket) for name, order in sent(orders, Start)]
        made.append((orders, [(hold.job, hold.start, hold.places) for hold in core.state.plan.holds]))
        if job % 10 == 0:
            waiting = (id for id, entry in core.state.jobs.items() if entry.has_tasks_to_give)
            made.append({id: core.why_waiting(id) for id in waiting})
    return made


@pytest.mark.parametrize("seed", [*range(12), 13, 14, 15, 25, *range(30, 36)])
def test_skipping_changes_no_decision(seed, monkeypatch):
    skipping = decisions(seed)
    monkeypatch.setattr(cycle._Pass, "_must_all_wait", lambda *_: False)
    monkeypatch.setattr(cycle._Pass, "_stands_for", lambda *_: False)
    monkeypatch.setattr(cycle._Pass, "_is_moot", lambda *_: False)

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
