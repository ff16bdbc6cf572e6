"""Checkpoints and losses of nodes bear the time at which they happened, not that at which it was heard."""

from hirsel.controller.telemetry.node_clock import NodeClock
from hirsel.model.messages import Bulletin, Ended, Progressed
from hirsel.model.records import Exit, Progress
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, submitted


def test_a_checkpoint_is_dated_within_its_attempt_and_a_step_may_be_saved_twice():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.run(1)
    pool.wait(500)
    for saves, (step, at) in enumerate(((1, 5.0), (2, 1100.0), (2, 1200.0), (3, 9e9)), 1):
        for _ in range(2):
            pool.report("n1", Progressed(pool.ticket(1), Progress(committed=step, saves=saves, saved_at=at)))
    pool.wait(500)
    pool.end(1, at=1600.0, progress=Progress(committed=4))

    assert pool.task(1).attempt.commits == ((1000, 1), (1100, 2), (1200, 2), (1500, 3), (1600, 4))


def test_a_checkpoints_time_is_moved_from_its_nodes_clock():
    clock, progress = NodeClock(lambda: 5000.0, local=False), Progress(committed=1, saved_at=8000.0)
    clock.hear(Bulletin(news=[], sent_at=8600.0))

    assert clock.in_our_time(Progressed(1, progress)).progress.saved_at == 4400
    assert clock.in_our_time(Ended(1, 0, Exit(at=8500.0, progress=progress))).exit.progress.saved_at == 4400


def test_a_node_is_lost_since_it_was_last_heard_even_after_a_restart():
    pool = pool_of(node())
    pool.handle(events.Left("n1", silent_for=15.0))
    pool.wait(60)
    pool.restart()
    assert pool.core.state.nodes["n1"].left_at == 985

    pool.rejoin("n1")
    assert pool.core.state.nodes["n1"].left_at is None and pool.nodes["n1"].left_at is None
