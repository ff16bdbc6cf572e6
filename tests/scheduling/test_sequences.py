"""Seeded sequences of requests and faults, over the real core and a model of the keepers.

`CheckedPool` checks the books after every event. The invariants here check the books against what
the keepers really did.
"""

import contextlib
import math
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from scheduling.keepers import Keeper

from hirsel.model.errors import BadRequest
from hirsel.model.messages import Pulse
from hirsel.scheduling.state import events
from rigs.core import FREEZE_AFTER, CheckedPool, check_fits, gib, node, submitted

NODES = [
    node("head", cards=[gib(16)], cpus=2, mem=gib(8), local=True),
    node("gpus", cards=[gib(16), gib(24)], cpus=4, mem=gib(16)),
    node("cpus", cpus=2, mem=gib(8)),
]
SHAPES = [
    {"on": "gpus"},
    {"gpu": "10GB"},
    {"gpu": 0.5, "cpus": 0.5},
    {"gpu": 1},
    {"gpu": 2},
    {"gpu": 1, "device_policy": "cuda-preferred"},
    {"mem": "6GB"},
    {"cpus": 2},
    {"ranks": 3, "gpu": 1},
    {"ranks": 2, "cpus": 2},
    {"ranks": 4, "gpu": "7GB", "share_cards": True},
    {"nodes": 2},
    {"each_node": True, "gpu": "4GB", "device_policy": "cuda-preferred"},
]
RULES = [
    {},
    {"array": "0-3"},
    {"array": "0-19%2"},
    {"retries": 1},
    {"no_requeue": True},
    {"priority": 1, "grace": 0},
    {"preemptible": True, "grace": 10},
    {"time": "15s", "array": "0-3"},
]
shapes, rules = st.sampled_from(SHAPES), st.sampled_from(RULES)
names = st.sampled_from(["gpus", "cpus", "head"])
picks = st.integers(0, 11)
promptly = st.booleans()
delays, spans = st.sampled_from([0, 10, 25, 320]), st.sampled_from([15, 60, 700])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = CheckedPool()
        self.keepers = {hello.info.name: Keeper(hello, lambda: self.pool.now) for hello in NODES}
        self.exchanged = self.last_ticket = 0
        for name in self.keepers:
            self.join(name, promptly=True)

    def send(self, orders):
        self.new_attempts_keep_to_the_calendar()
        for name, order in orders:
            assert self.keepers[name].linked, "an order went to a lost node"
            self.keepers[name].inbox.append(order)

    def handle(self, event):
        self.send(self.pool.handle(event))

    def request(self, call, *arguments, **options):
        with contextlib.suppress(BadRequest):
            self.send(call(*arguments, **options))

    def pick_job(self, pick):
        return len(self.pool.jobs) - pick % len(self.pool.jobs)

    def exchange(self, promptly=True):
        while promptly and (busy := [k for k in self.keepers.values() if k.linked and (k.inbox or k.outbox)]):
            self.exchanged += 1
            assert self.exchanged < 10_000, "the messages never stop"
            for keeper in busy:
                self.deliver_orders(keeper.name, len(keeper.inbox), twice=False)
                self.deliver_reports(keeper.name, len(keeper.outbox), twice=False)

    def end_ranks(self):
        for keeper in self.keepers.values():
            for key in () if keeper.fenced else list(keeper.running):
                keeper.exit(key, 0)

    @initialize(jobs=st.lists(st.tuples(shapes, rules), min_size=2, max_size=4), promptly=promptly)
    def begin_busy(self, jobs, promptly):
        for shape, job_rules in jobs:
            self.handle(submitted(len(self.pool.jobs) + 1, **shape, **job_rules))
        self.exchange(promptly)

    @rule(shape=shapes, rules=rules, after=st.sampled_from([None, None, "after", "after_any"]), pick=picks)
    def submit(self, shape, rules, after, pick):
        dependency = {after: self.pick_job(pick)} if after else {}
        self.request(self.pool.handle, submitted(len(self.pool.jobs) + 1, **shape, **rules, **dependency))

    @rule(pick=picks, index=st.sampled_from([None, 0, 2]), promptly=promptly)
    def cancel(self, pick, index, promptly):
        self.handle(events.Cancelled(self.pick_job(pick), index))
        self.exchange(promptly)

    @rule(pick=picks, held=st.booleans())
    def hold(self, pick, held):
        self.request(self.pool.handle, events.Held(self.pick_job(pick), held))

    @rule(pick=picks, change=st.sampled_from([{"priority": 2}, {"gpu": "12GB"}, {"cpus": 2}, {"time": "1h"}]))
    def update(self, pick, change):
        self.request(self.pool.update, self.pick_job(pick), **change)

    @rule(pick=picks)
    def retry(self, pick):
        if self.pool.jobs[job := self.pick_job(pick)].outcome in ("failed", "cancelled"):
            self.request(self.pool.retry, job)

    @rule(name=names, count=st.integers(1, 4), twice=st.booleans())
    def deliver_orders(self, name, count, twice):
        keeper = self.keepers[name]
        for _ in range(min(count, len(keeper.inbox))):
            order = keeper.inbox.popleft()
            for _ in range(1 + twice):
                keeper.obey(order)
            self.ranks_fit_their_nodes()
            self.attempts_never_overlap()

    @rule(name=names, count=st.integers(1, 4), twice=st.booleans())
    def deliver_reports(self, name, count, twice):
        keeper = self.keepers[name]
        if keeper.linked and keeper.outbox:
            reports = [keeper.outbox.popleft() for _ in range(min(count, len(keeper.outbox)))]
            for _ in range(1 + twice):
                self.handle(events.Reported(name, reports))

    @rule(chosen=st.lists(picks, min_size=1, max_size=3), code=st.sampled_from([0, 0, 1]), promptly=promptly)
    def exit(self, chosen, code, promptly):
        for pick in chosen:
            if ranks := [(k, key) for k in self.keepers.values() if not k.fenced for key in k.running]:
                keeper, key = ranks[pick % len(ranks)]
                keeper.exit(key, code)
            self.exchange(promptly)

    @rule(seconds=st.sampled_from([1, 20, FREEZE_AFTER - 1, FREEZE_AFTER * 1.2]), promptly=promptly)
    def pass_time(self, seconds, promptly):
        for keeper in self.keepers.values():
            keeper.give_back()
        self.send(self.pool.wait(seconds))
        self.what_is_closed_is_being_emptied()
        self.send([(k.name, Pulse(self.pool.now, FREEZE_AFTER)) for k in self.keepers.values() if k.linked])
        self.exchange(promptly)

    @rule(name=names, seconds=st.sampled_from([0, 20, FREEZE_AFTER - 1, FREEZE_AFTER * 1.2]))
    def cut(self, name, seconds):
        if self.keepers[name].linked:
            self.keepers[name].cut()
            self.handle(events.Left(name))
        if seconds:
            self.pass_time(seconds, promptly=True)

    @rule(name=names, promptly=promptly)
    def join(self, name, promptly):
        self.cut(name, 0)
        self.handle(events.Joined(self.keepers[name].greet(), FREEZE_AFTER))
        self.send([(name, Pulse(self.pool.now, FREEZE_AFTER))])
        self.exchange(promptly)

    @rule(name=names, declared_dead=st.booleans())
    def lose_power(self, name, declared_dead):
        self.cut(name, 0)
        self.keepers[name].lose_power()
        if declared_dead:
            self.handle(events.DeclaredDead(name))

    @rule(name=names, draining=st.booleans())
    def drain(self, name, draining):
        self.handle(events.Drained(name, draining))

    @rule(name=names, delay=delays, span=st.none() | spans)
    def plan_maintenance(self, name, delay, span):
        self.send(self.pool.drain(name, at=delay, until=span and delay + span))

    @rule(
        cards=st.integers(1, 3), delay=delays, span=spans, jobs=st.lists(st.tuples(shapes, rules), max_size=2)
    )
    def reserve(self, cards, delay, span, jobs):
        before = self.pool.last_reservation
        self.request(self.pool.reserve, cards, delay, delay + span)
        for shape, job_rules in jobs if self.pool.last_reservation > before else ():
            self.submit(shape, job_rules | {"reservation": before + 1}, None, 0)

    @rule(delay=delays, span=spans, rules=rules, promptly=promptly)
    def reserve_under_preemptible_work(self, delay, span, rules, promptly):
        """Most other jobs have no time limit, and so leave no card to book."""
        for job in sorted({grant.job for grant in self.pool.core.state.nodes["gpus"].holdings.values()}):
            if self.pool.jobs[job].spec.needs.gpu and not self.pool.jobs[job].spec.preemptible:
                self.request(self.pool.update, job, preemptible=True)
        self.reserve(1, delay, span, [({"gpu": 1}, rules)])
        self.pass_time(delay, promptly)

    @rule(pick=picks)
    def unreserve(self, pick):
        if booked := sorted(self.pool.reservations):
            self.handle(events.Unreserved(booked[pick % len(booked)]))

    @rule(shape=shapes, delay=delays)
    def submit_for_later(self, shape, delay):
        self.submit(shape, {"begin": self.pool.now + delay}, None, 0)

    @rule(uuid=st.sampled_from(["gpus/0", "gpus/1", "head/0"]), problem=st.sampled_from([None, "it is hot"]))
    def change_health(self, uuid, problem):
        if self.keepers[uuid.partition("/")[0]].linked:
            self.send(self.pool.read(uuid, problem=problem))

    @rule(rejoining=st.lists(names, unique=True), promptly=promptly)
    def restart_controller(self, rejoining, promptly):
        for keeper in self.keepers.values():
            keeper.cut()
        self.pool.restart()
        for name in rejoining:
            self.join(name, promptly)

    @rule(
        shape=shapes, legs=st.integers(1, 4), name=names, fault=st.sampled_from(["restart", "power", "cut"])
    )
    def fault_amid_starts(self, shape, legs, name, fault):
        """Single steps seldom land a fault between an order, its answer and a gang's release."""
        self.exchange()
        self.end_ranks()
        self.submit(shape, {"priority": 3}, None, 0)
        for leg in range(legs):
            deliver = self.deliver_orders if leg % 2 else self.deliver_reports
            for each in self.keepers:
                deliver(each, 1000, twice=False)
        if fault == "restart":
            self.restart_controller(list(self.keepers), promptly=True)
            return
        if fault == "power":
            self.lose_power(name, declared_dead=False)
        else:
            self.cut(name, FREEZE_AFTER * 1.2)
        self.join(name, promptly=True)

    def bookings_under(self, task):
        """The reservations, other than its own, that have any card of the task."""
        own, cards = (
            self.pool.jobs[task.job].spec.needs.reservation,
            set(self.pool.cards_of(task.job, task.index)),
        )
        return [
            x for x in self.pool.reservations.values() if x.id != own and cards & set(self.pool.booked(x.id))
        ]

    def maintenance_under(self, task):
        plans = (self.pool.nodes[name].maintenance for name in self.pool.nodes_of(task.job, task.index))
        return [plan for plan in plans if plan and plan.start]

    def new_attempts_keep_to_the_calendar(self):
        pool = self.pool
        for task in (task for ticket, task in pool.core.state.tickets.items() if ticket > self.last_ticket):
            spec = pool.jobs[task.job].spec
            ends_at, own = (
                pool.now + (spec.time_limit or math.inf),
                pool.reservations.get(spec.needs.reservation),
            )
            assert pool.now >= (spec.begin or 0)
            assert all(ends_at <= plan.start for plan in self.maintenance_under(task))
            for booking in self.bookings_under(task):
                assert (pool.now if spec.preemptible or own else ends_at) < booking.start
            if own:
                assert own.start <= pool.now < own.end
                assert set(pool.cards_of(task.job, task.index)) <= set(pool.booked(own.id))
        self.last_ticket = pool.last_ticket

    def what_is_closed_is_being_emptied(self):
        for task in self.pool.core.state.tickets.values():
            if any(
                x.start <= self.pool.now for x in self.bookings_under(task) + self.maintenance_under(task)
            ):
                assert task.attempt.halt

    @invariant()
    def only_jobs_that_agreed_to_it_make_way_for_a_reservation(self):
        for task in self.pool.core.state.tickets.values():
            spec, attempt = self.pool.jobs[task.job].spec, task.attempt
            if not (spec.preemptible or spec.needs.reservation or spec.time_limit or attempt.halt):
                assert not self.bookings_under(task)

    @invariant()
    def ranks_fit_their_nodes(self):
        for keeper in self.keepers.values():
            places = [work.start.places[rank] for (_, rank), work in keeper.running.items()]
            check_fits(keeper.hello.info, keeper.hello.reading.survey.cards, places)

    @invariant()
    def attempts_never_overlap(self):
        """Only a task's present attempt is ever awake, whether or not the next has found room yet."""
        for keeper in self.keepers.values():
            for work in keeper.awake():
                task = self.pool.task(work.start.job, work.task.index)
                assert task.under_way and task.attempt.ticket == work.task.ticket

    @invariant()
    def a_keeper_that_has_heard_everything_lacks_no_order(self):
        for ticket, task in self.pool.core.state.tickets.items():
            for at, rank in enumerate(task.attempt.ranks):
                keeper = self.keepers[rank.place.node]
                if keeper.linked and not keeper.inbox and not keeper.outbox and not rank.exit:
                    work = keeper.running.get((ticket, at)) or keeper.waiting[ticket]
                    assert work.released == task.attempt.released
                    assert bool(work.halt) == bool(task.attempt.halt)

    @invariant()
    def every_start_is_recorded_and_happens_once(self):
        spawned = [one for keeper in self.keepers.values() for one in keeper.spawned]
        assert max(Counter(one[:4] for one in spawned).values(), default=1) == 1
        for job, index, number, _, ticket in spawned:
            assert [a.ticket for a in self.pool.task(job, index).attempts if a.number == number] == [ticket]

    @invariant()
    def only_what_really_succeeded_counts_so(self):
        for task in self.pool.tasks.values():
            for at, rank in enumerate(task.attempt.ranks) if task.state == "succeeded" else ():
                assert self.keepers[rank.place.node].codes[task.attempt.ticket, at] == 0

    def teardown(self):
        """Once the faults stop, every job ends and nothing stays held."""
        for name, keeper in self.keepers.items():
            self.drain(name, False)
            if not keeper.linked:
                self.join(name, promptly=False)
        for job in list(self.pool.core.state.jobs):
            self.handle(events.Held(job, False))
        for uuid in ("gpus/0", "head/0"):
            self.change_health(uuid, None)
        self.pass_time(1, promptly=True)
        self.pass_time(1200, promptly=True)  # past every reservation and every --begin
        assert not self.pool.reservations
        while any(keeper.running and not keeper.fenced for keeper in self.keepers.values()):
            self.end_ranks()
            self.exchange()
        state = self.pool.core.state
        assert {job: self.pool.why_waiting(job) for job in state.jobs} == {}
        assert not state.tickets and not state.plan.holds
        assert not any(ledger.holdings or ledger.obstacle for ledger in state.nodes.values())
        assert not any(keeper.waiting or keeper.ended for keeper in self.keepers.values())
        self.every_start_is_recorded_and_happens_once()
        self.only_what_really_succeeded_counts_so()


TestSequences = pytest.mark.timeout(600)(PoolMachine.TestCase)
TestSequences.settings = settings(
    max_examples=int(os.environ.get("HIRSEL_TEST_SEQUENCES", "250")),
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
