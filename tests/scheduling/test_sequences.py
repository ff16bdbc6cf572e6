"""Seeded sequences of requests and faults, over the real core and a model of the keepers.

`CheckedPool` checks the books after every event. The invariants here check the books against what
the keepers really did.
"""

import contextlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from scheduling.keepers import Keeper

from hirsel.model.errors import BadRequest
from hirsel.model.messages import Pulse
from hirsel.model.records import Job
from hirsel.scheduling.state import events
from hirsel.scheduling.state.short_jobs import SHORT_IN_A_ROW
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
]
shapes, rules = st.sampled_from(SHAPES), st.sampled_from(RULES)
names = st.sampled_from(["gpus", "cpus", "head"])
picks = st.integers(0, 11)
promptly = st.booleans()


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = CheckedPool()
        self.keepers = {hello.info.name: Keeper(hello, lambda: self.pool.now) for hello in NODES}
        self.exchanged = 0
        for name in self.keepers:
            self.join(name, promptly=True)

    def send(self, orders):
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

    @rule(shape=shapes, count=st.integers(2, 6), promptly=promptly)
    def submit_short_jobs(self, shape, count, promptly):
        """They are taken to follow many short jobs of their kind."""
        for _ in range(count):
            event = submitted(len(self.pool.jobs) + 1, name="sweep", priority=2, **shape)
            history = self.pool.core.state.short_jobs
            for _ in range(SHORT_IN_A_ROW):
                history.note_end(Job(id=0, user="ada", spec=event.spec, submitted_at=0), 0.001)
            self.request(self.pool.handle, event)
        self.exchange(promptly)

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
        self.pass_time(1, promptly=True)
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
    max_examples=450,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
