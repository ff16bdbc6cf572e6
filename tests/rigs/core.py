"""Drives the scheduling core with no processes: events in, orders out, invariants checked after each.

A node's id is its name, and its cards' UUIDs are `NAME/0`, `NAME/1` and so on.
"""

from collections import Counter, defaultdict
from itertools import combinations

from msgspec import msgpack
from msgspec.structs import replace

from hirsel.model.errors import HirselError
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card, GpuProcess, Survey
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.options import build_spec, parse_gpu, update_spec
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.messages import Ended, Hello, Reading, Ready, Start, Started
from hirsel.model.offerings import Offering
from hirsel.model.programs import Program
from hirsel.model.records import Exit, Job, Maintenance, Node, NodeInfo, Task
from hirsel.model.reservations import Reservation
from hirsel.model.units import GIB, MIB
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.lifecycle.conditions import subjects
from hirsel.scheduling.policy.forecast import ends_on
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import nodes_of

FREEZE_AFTER = 300.0


def gib(count):
    return int(count * GIB)


def mib(count):
    return int(count * MIB)


def card(size, model="Tesla T4", **fields):
    return Card(uuid="", model=model, memory_bytes=size, total_bytes=size, **fields)


def node(name="n1", cards=(), cpus=64, mem=256 * GIB, local=False, **fields):
    """A node's first word on joining. Each of `cards` is a size or a `card`."""
    cards = [card(one) if isinstance(one, int) else one for one in cards]
    cards = tuple(replace(one, uuid=f"{name}/{at}", index=at) for at, one in enumerate(cards))
    if not local:
        fields = {"address": f"{name}.test", "controller_address": "controller.test"} | fields
    info = NodeInfo(id=name, name=name, millicpus=int(cpus * 1000), memory_bytes=mem, **fields)
    return Hello(info=info, reading=Reading(Survey(cards)), keeper="first", tickets=[], reports=[])


def pool_of(*nodes):
    pool = CheckedPool()
    for hello in nodes:
        pool.handle(events.Joined(hello, FREEZE_AFTER))
    return pool


def submitted(job, user="ada", modest=False, **options):
    """`options` are those of `hirsel submit`."""
    return events.Submitted(job, user, replace(build_spec(options, f"job{job}"), modest=modest))


def stranger(size, user="bob", **fields):
    """A process on a card that the pool did not start."""
    return GpuProcess(pid=9, memory_bytes=size, user=user, **fields)


def sent(orders, kind):
    """The orders of one kind, each with its node."""
    return [(name, order) for name, order in orders if isinstance(order, kind)]


def started(orders):
    """The jobs that these orders start, in order."""
    return list(dict.fromkeys(order.job for _, order in sent(orders, Start)))


def started_tasks(orders):
    return [task.index for _, order in sent(orders, Start) for task in order.tasks]


class CheckedPool:
    """The real `SchedulerCore`, with a store that holds only what the pool asked to have stored."""

    def __init__(self):
        self.now = 1000.0
        self.core = SchedulerCore()
        self.jobs, self.tasks, self.nodes, self.last_ticket = {}, {}, {}, 0
        self.loans, self.offerings, self.reservations = {}, {}, {}
        self.last_reservation, self.programs = 0, {}
        self.hellos = {}

    def handle(self, event):
        if isinstance(event, events.Submitted):
            event.outcomes = self._outcomes(event.spec)
            event.states = self._states(event.spec)
        try:
            orders = self.core.handle(event, self.now)
        except HirselError:
            assert not self.core.take_changes() and not self.core.state.orders, "a refusal changed something"
            check(self)
            raise
        if isinstance(event, events.Joined):
            self.hellos[event.hello.info.id] = event.hello
        changes = self.core.take_changes()
        self.jobs |= {key: _copy(job, Job) for key, job in changes.jobs.items()}
        self.tasks |= {key: _copy(task, Task) for key, task in changes.tasks.items()}
        self.nodes |= {key: _copy(one, Node) for key, one in changes.nodes.items()}
        for stored, changed, kind in (
            (self.loans, changes.loans, ExternalLease),
            (self.offerings, changes.offerings, Offering),
            (self.reservations, changes.reservations, Reservation),
            (self.programs, changes.programs, Program),
        ):
            for key, record in changed.items():
                stored.pop(key, None)
                stored |= {key: _copy(record, kind)} if record else {}
        if changes:
            self.last_ticket = self.core.state.last_ticket
        check(self)
        return orders

    def restart(self):
        """The controller is killed, and comes back knowing only what was stored."""
        self.core = SchedulerCore(
            [_copy(one, Node) for one in self.nodes.values()],
            [_copy(job, Job) for job in self.jobs.values() if job.ended_at is None],
            [_copy(task, Task) for task in self.tasks.values() if task.state in ("queued", "running")],
            self.last_ticket,
            [_copy(loan, ExternalLease) for loan in self.loans.values()],
            self.offerings.values(),
            booked=self.reservations.values(),
            programs=[_copy(program, Program) for program in self.programs.values()],
        )
        check(self)

    def why_waiting(self, job):
        return self.core.why_waiting(job)

    def task(self, job, index=0):
        return self.tasks[job, index]

    def ticket(self, job, index=0):
        return self.task(job, index).attempt.ticket

    def ending(self, job, index=0):
        return self.task(job, index).state, self.task(job, index).reason

    def nodes_of(self, job, index=0):
        """Each rank's node."""
        return [rank.place.node for rank in self.task(job, index).attempt.ranks]

    def cards_of(self, job, index=0):
        """The cards of all ranks, in rank order."""
        return [lease.uuid for rank in self.task(job, index).attempt.ranks for lease in rank.place.leases]

    def reserve(self, cards, start, end, user="ada", allowance=None, **needs):
        """Book cards from so many seconds from now until so many, and return the orders."""
        wanted = Reservation(
            id=self.last_reservation + 1,
            made_by=user,
            users=(user,),
            needs=ResourceRequest(gpu=parse_gpu(cards), millicpus=0, **needs),
            start=self.now + start,
            end=self.now + end,
        )
        orders = self.handle(events.Reserved(wanted, allowance))
        self.last_reservation += 1
        return orders

    def booked(self, reservation):
        return sorted(card.uuid for card in self.reservations[reservation].cards)

    def drain(self, name, at=None, until=None, reason=None):
        """The times are seconds from now."""
        times = (None if each is None else self.now + each for each in (at, until))
        return self.handle(events.Drained(name, True, Maintenance(*times, reason)))

    def update(self, job, **options):
        record = self._record(job)
        return self.handle(events.Updated(record, update_spec(record.spec, options)))

    def retry(self, job, states=("failed", "cancelled")):
        record = self._record(job)
        tasks = [_copy(t, Task) for t in self.tasks.values() if t.job == job and t.state in states]
        skipped = None if "cancelled" in states else []
        return self.handle(
            events.Retried(
                record, tasks, skipped, self._outcomes(record.spec), states=self._states(record.spec)
            )
        )

    def report(self, name, *reports):
        return self.handle(events.Reported(name, reports))

    def run(self, job, index=0):
        """The keepers report that every rank of a task has started."""
        attempt = self.task(job, index).attempt
        if not attempt.released:
            for name in nodes_of(attempt):
                self.report(name, Ready(attempt.ticket, 29500))
        for at, rank in enumerate(attempt.ranks):
            self.report(rank.place.node, Started(attempt.ticket, at, 100 + at, self.now))

    def end(self, job, index=0, *, rank=None, code=0, **fields):
        """One rank exits, or all that are left. A rank that was told to stop says so, as keepers do."""
        attempt, orders = self.task(job, index).attempt, []
        exit = Exit(code=code, **{"at": self.now, "halt": attempt.halt} | fields)
        for at, one in enumerate(attempt.ranks):
            if rank in (None, at) and one.exit is None:
                orders += self.report(one.place.node, Ended(attempt.ticket, at, exit))
        return orders

    def finish(self, job, index=0, *, code=0, seconds=10.0):
        """A task starts, runs for a while and exits."""
        self.run(job, index)
        self.now += seconds
        return self.end(job, index, code=code)

    def process(self, job, size, rank=0):
        """What a monitor shows of one of the pool's ranks."""
        return GpuProcess(pid=100 + rank, memory_bytes=size, user="ada", ticket=self.ticket(job), rank=rank)

    def read(self, uuid, *processes, **fields):
        """A new reading, in which one card differs from how it was when its node joined."""
        name = uuid.partition("/")[0]
        fields = {"processes": processes, "used_bytes": sum(p.memory_bytes or 0 for p in processes)} | fields
        cards = self.hellos[name].reading.survey.cards
        cards = tuple(replace(one, **fields) if one.uuid == uuid else one for one in cards)
        return self.report(name, Reading(Survey(cards)))

    def wait(self, seconds):
        self.now += seconds
        return self.handle(events.Ticked(seconds))

    def rejoin(self, name, freeze_after=FREEZE_AFTER, **fields):
        """The node is back. Unless told otherwise, its keeper is the same one and runs nothing."""
        hello = replace(self.hellos[name], **{"tickets": [], "reports": []} | fields)
        return self.handle(events.Joined(hello, freeze_after))

    def _record(self, job):
        entry = self.core.state.jobs.get(job)
        return entry.job if entry else _copy(self.jobs[job], Job)

    def _states(self, spec):
        states = {}
        for ref in subjects(spec):
            if (job := self.jobs.get(ref.job)) and ref.task is None:
                states[ref] = job.outcome or "queued"
            elif ref in self.tasks:
                states[ref] = self.tasks[ref].state
            elif job and array_indices.contains(job.spec.array, ref.task):
                states[ref] = "cancelled" if array_indices.contains(job.skipped, ref.task) else "queued"
        return states

    def _outcomes(self, spec):
        outcomes = {other: self.jobs[other].outcome for other in spec.after + spec.after_any}
        return {other: outcome for other, outcome in outcomes.items() if outcome}


def _copy(record, kind):
    return msgpack.decode(msgpack.encode(record), type=kind)


def _check_users(pool):
    state, held = pool.core.state, Counter()
    grants = [grant for entry in state.jobs.values() for grant in entry.grants.values()]
    assert set(grants) == {grant for ledger in state.nodes.values() for grant in ledger.holdings.values()}
    assert state.ledger.preemptible == {grant.id: grant for grant in grants if grant.holder.spec.preemptible}
    for grant in grants:
        assert grant.holder is state.jobs[grant.job].job
        assert {state.tickets[ticket].job for ticket in grant.tickets} == {grant.job}
    for allocation in (*grants, *state.ledger.preparations.values()):
        held[allocation.holder.user] += allocation.load.millicards
    assert +held == +Counter({name: user.held.millicards for name, user in state.users.items()})


def _check_calendar(pool):
    state = pool.core.state
    assert state.calendar.reservations == pool.reservations
    assert state.calendar.maintenance == {
        name: x.maintenance for name, x in pool.nodes.items() if x.maintenance
    }
    for one, other in combinations(pool.reservations.values(), 2):
        at_once = one.start < other.end and other.start < one.end
        assert not (at_once and set(one.cards) & set(other.cards)), "two reservations promise one card"
    for entry in state.jobs.values():
        assert entry.job.spec.needs.reservation in (None, *pool.reservations)


def check(pool):
    _check_calendar(pool)
    _check_users(pool)
    _check_leases(pool)
    _check_no_task_is_lost(pool)
    _check_store_agrees(pool)
    for job, entry in pool.core.state.jobs.items():
        if entry.has_tasks_to_give:
            assert pool.why_waiting(job) not in ("", "it is about to start"), f"job {job} waits for nothing"


def check_fits(info, cards, places):
    """These places, held at the same time, are within what the node has."""
    assert sum(place.millicpus for place in places) <= info.millicpus, f"CPUs over-leased on {info.name}"
    assert sum(place.memory_bytes for place in places) <= info.memory_bytes, f"RAM over-leased on {info.name}"
    for one in cards:
        leases = [lease for place in places for lease in place.leases if lease.card_uuid == one.uuid]
        assert sum(lease.memory_bytes for lease in leases) <= one.memory_bytes, f"{one.uuid} is over-leased"
        sharers = Counter(lease.uuid for lease in leases)
        for lease in leases:
            assert lease.kind == "share" or sharers[lease.uuid] == 1, f"{lease.uuid} is not whole"
        cuts = [
            one.profile(x.profile).at(x.start)
            for x in leases
            if x.start is not None and one.profile(x.profile)
        ]
        assert not any(a.clashes(b) for a, b in combinations(cuts, 2)), f"instances overlap on {one.uuid}"
        assert len({x.memory_bytes for x in leases if x.kind == "vgpu"}) <= 1, f"{one.uuid} has two sizes"


def _check_leases(pool):
    held = defaultdict(dict)
    for task in pool.tasks.values():
        for at, rank in enumerate(task.attempt.ranks) if task.under_way else ():
            held[rank.place.node][task.attempt.grant, at] = rank.place
    for name, ledger in pool.core.state.nodes.items():
        ranks = ((grant.id, *each) for grant in ledger.holdings.values() for each in enumerate(grant.places))
        assert {(grant, at): place for grant, at, place in ranks if place.node == name} == held[name]
        _check_running_totals(ledger)
        _check_cached_ends(pool.core.state, ledger)
        assert ledger.loans == {key: loan for key, loan in pool.loans.items() if loan.node == name}
        check_fits(ledger.record.info, ledger.record.cards, list(ledger.places()))


def _check_running_totals(ledger):
    places = [place for each in ledger.job_allocations() for place in each.by_node[ledger.id]]
    assert ledger.held() == (sum(x.millicpus for x in places), sum(x.memory_bytes for x in places))
    for account in ledger.accounts():
        devices = [x for place in places for x in place.leases if x.card_uuid == account.card.uuid]
        assert Counter(device for _, device in account.granted) == Counter(devices)
        assert account.granted_bytes == sum(device.memory_bytes for device in devices)


def _check_cached_ends(state, ledger):
    cached, ledger.ends = ends_on(state, ledger), None
    assert cached == ends_on(state, ledger), f"the ends of the grants on {ledger.name} are out of date"


def _check_no_task_is_lost(pool):
    state = pool.core.state
    assert state.jobs.keys() == {job.id for job in pool.jobs.values() if job.ended_at is None}
    states = Counter((task.job, task.state) for task in pool.tasks.values())
    for job in pool.jobs.values():
        assert (job.ended_at is None) == (job.unfinished > 0)
        assert job.succeeded == states[job.id, "succeeded"]
        assert job.failed == states[job.id, "failed"]
        assert job.cancelled == states[job.id, "cancelled"] + array_indices.count(job.skipped)
        unfinished = states[job.id, "queued"] + states[job.id, "running"]
        assert job.unfinished == unfinished + array_indices.count(job.fresh)
        if entry := state.jobs.get(job.id):
            assert len(entry.live) + len(entry.again or ()) + len(entry.held) == unfinished
            assert job.awaiting <= state.jobs.keys()
    for task in pool.tasks.values():
        assert task.reason or task.state not in ("failed", "cancelled")
        assert all(attempt.ended_at is not None for attempt in task.attempts[:-1])
    tickets = [attempt.ticket for task in pool.tasks.values() for attempt in task.attempts]
    assert len(tickets) == len(set(tickets))


def _check_store_agrees(pool):
    state = pool.core.state
    assert pool.last_ticket == state.last_ticket
    for job, entry in state.jobs.items():
        assert pool.jobs[job] == entry.job
        for index, task in (*entry.live.items(), *(entry.again or {}).items()):
            assert _lasting(pool.tasks[job, index]) == _lasting(task)
    for name, ledger in state.nodes.items():
        assert replace(pool.nodes[name], cards=()) == replace(ledger.record, cards=())
        assert [one.uuid for one in pool.nodes[name].cards] == [one.uuid for one in ledger.record.cards]


def _lasting(task):
    """Leave out what is stored late on purpose: utilisation, and what keepers would say again."""
    if not task.under_way:
        return task
    attempt = replace(task.attempt, utilization_sum=0.0, utilization_samples=0)
    if not attempt.released:
        attempt.ranks = [replace(rank, port=None) for rank in attempt.ranks]
    return replace(task, attempts=[*task.attempts[:-1], attempt], results=None)
