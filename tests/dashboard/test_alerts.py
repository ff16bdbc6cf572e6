"""The overview's alerts, with no processes."""

from types import SimpleNamespace

from hirsel.controller.views import alerts
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, submitted


def alerts_of(pool, most):
    state = pool.core.state
    controller = SimpleNamespace(view=state, pods=SimpleNamespace(on=lambda _: ()))
    return alerts.alerts_of(controller, sorted(state.members(), key=lambda each: each.name), most)


def test_plans_do_not_bury_a_lost_node():
    pool = pool_of(*(node(name) for name in "abc"))
    for name in "ab":
        pool.drain(name, at=3600)
    pool.handle(events.Left("c"))

    found, first = alerts_of(pool, 1)

    assert (found, [(each["kind"], each["node"]) for each in first]) == (3, [("lost", "c")])


def test_idle_holders_are_all_counted_and_only_those_shown_are_described(monkeypatch):
    hellos = [node(name, [card(gib(16), used_bytes=0, utilization=0)] * 2) for name in "abc"]
    pool = pool_of(*hellos)
    pool.handle(submitted(1, gpu="2", ranks=2))
    pool.run(1)
    for job in (2, 3):
        pool.handle(submitted(job, gpu="1"))
        pool.run(job)
    for pool.now in (1001.0, 1091.0):
        for hello in hellos:
            pool.report(hello.info.id, hello.reading)
    described, describe = [], alerts._idle_job
    monkeypatch.setattr(alerts, "_idle_job", lambda *given: described.append(given) or describe(*given))

    found, (first,) = alerts_of(pool, 1)

    assert first["text"].startswith("job 1 (job1, ada) has left 64 GiB unused for at least 1m30s")
    assert first["text"].endswith(", here and on 1 other node")
    assert (found, len(described)) == (3, 1)
