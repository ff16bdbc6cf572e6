"""A job goes only to a keeper that honours its options."""

from msgspec.structs import replace

from hirsel.model.messages import Reading
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, submitted

SIGNAL = {"signal": "USR1@1m", "time": "1h", "gpu": "1GB"}


def upgraded(name, **older_keepers):
    hello = node(name, [gib(16)], revision=KEEPER_REVISION)
    return replace(hello, reading=replace(hello.reading, older_keepers=older_keepers))


def test_it_waits_for_an_upgrade_without_holding_up_other_jobs():
    pool = pool_of(node("old", [gib(16)]))

    assert not started(pool.handle(submitted(1, **SIGNAL)))

    assert pool.why_waiting(1) == "--signal needs a keeper of a newer release: Hirsel on old must be upgraded"
    assert started(pool.handle(submitted(2, gpu="1"))) == [2]
    assert started(pool.handle(events.Joined(upgraded("new")))) == [1]
    assert not started(pool.handle(submitted(3, each_node=True, signal="USR1@1m", time="1h")))


def test_only_the_keeper_that_would_run_it_counts():
    pool = pool_of(hello := upgraded("n1", ada=0))

    def of_user(job, user):
        spec = (event := submitted(job, user, **SIGNAL)).spec
        event.spec = replace(spec, needs=replace(spec.needs, keeper=replace(spec.needs.keeper, user=user)))
        return event

    assert not started(pool.handle(of_user(1, "ada")))
    assert "replaced only once its jobs have ended" in pool.why_waiting(1)
    assert started(pool.handle(of_user(2, "bob"))) == [2]
    assert started(pool.report("n1", Reading(hello.reading.survey))) == [1]
