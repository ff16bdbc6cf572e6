"""A store of the release may have separate jobs that were queued on one grant."""

import pytest
from msgspec.structs import replace

from hirsel.model.jobs.options import build_spec
from hirsel.model.messages import Ended, Returned, Started
from hirsel.model.records import Exit
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, submitted


def reopened():
    """Return a core with one card, on which job 1 runs and jobs 2 and 3 are queued. Job 4 waits."""
    hello = node(cards=[gib(16)])
    pool = pool_of(hello)
    pool.handle(submitted(1, gpu=1))
    first, jobs, tasks = pool.task(1), [], []
    for id in (1, 2, 3):
        ranks = [replace(rank) for rank in first.attempt.ranks]
        jobs.append(replace(pool.jobs[1], id=id))
        attempt = replace(first.attempt, ticket=id, ahead=id > 1, ranks=ranks)
        tasks.append(replace(first, job=id, attempts=[attempt]))
    core = SchedulerCore(pool.nodes.values(), jobs, tasks, last_ticket=3)
    core.handle(events.Joined(replace(hello, tickets=[1, 2, 3])), pool.now)
    assert not started(core.handle(events.Submitted(4, "ada", build_spec({"gpu": 1}, "later")), pool.now))
    return core, jobs


def report(core, *reports):
    return started(core.handle(events.Reported("n1", reports), 2000.0))


def finish(core, ticket):
    return report(core, Started(ticket, 0, 100, 1500.0), Ended(ticket, 0, Exit(at=1600.0, code=0)))


def test_the_card_stays_held_until_the_last_of_them_has_ended():
    core, jobs = reopened()

    assert [finish(core, ticket) for ticket in (1, 2, 3)] == [[], [], [4]]
    assert [job.outcome for job in jobs] == ["succeeded"] * 3
    assert core.state.user("ada").held.millicards == 1000


@pytest.mark.parametrize("tickets", [(2, 3), (3, 2)])
def test_those_that_the_keeper_returns_run_in_their_order(tickets):
    core, _ = reopened()

    assert not report(core, *map(Returned, tickets))
    assert [finish(core, ticket) for ticket in (1, 4, 5)] == [[2], [3], [4]]
