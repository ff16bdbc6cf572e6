"""Retries that checkpoints earn, and gangs that take the ranks that fit."""

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.messages import Progressed
from hirsel.model.records import Progress, StopRequest
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, submitted


def attempts_until_it_fails(progress_of, **options):
    pool = pool_of(node())
    pool.handle(submitted(1, **options))
    while pool.task(1).state != "failed" and (number := len(pool.task(1).attempts)) < 20:
        pool.run(1)
        pool.end(1, code=1, progress=progress_of(number))
    return len(pool.task(1).attempts)


@pytest.mark.parametrize(
    ("progress_of", "options", "attempts"),
    [
        (lambda n: None, {}, 1),
        (lambda n: Progress(reached=5), {}, 1),
        (lambda n: Progress(committed=10), {}, 4),
        (lambda n: Progress(resumed=10), {}, 4),
        (lambda n: Progress(committed=10 if n % 2 else 5), {}, 4),
        (lambda n: Progress(committed=min(n, 6)), {}, 9),
        (lambda n: Progress(committed=n), {"retries": 1}, 20),
        (lambda n: Progress(committed=n), {"retries": 0}, 1),
        (lambda n: Progress(committed=n), {"no_requeue": True}, 1),
    ],
)
def test_only_a_newer_checkpoint_earns_retries_back(progress_of, options, attempts):
    assert attempts_until_it_fails(progress_of, **options) == attempts


def test_a_commit_is_remembered_across_a_restart_and_a_lost_rank():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.run(1)
    pool.report("n1", Progressed(pool.ticket(1), Progress(step=12, reached=12, committed=10)))

    pool.restart()
    pool.rejoin("n1", keeper="second")
    pool.finish(1, code=1)

    assert len(pool.task(1).attempts) == 3


def test_a_job_that_stopped_early_has_not_succeeded_whatever_its_status():
    pool = pool_of(node())
    pool.handle(submitted(1, retries=0))
    pool.run(1)

    pool.end(1, code=0, progress=Progress(committed=3, stopped=True))

    assert pool.ending(1) == ("failed", "it stopped on SIGTERM before its last step")


def test_a_job_that_always_stalls_comes_to_an_end():
    pool = pool_of(node())
    pool.handle(submitted(1, stall_after="1m"))

    for _ in range(4):
        pool.run(1)
        pool.end(1, code=137, halt=StopRequest("stall", "it stalled"))

    assert pool.ending(1) == ("failed", "it stalled")


def test_a_range_takes_what_fits_at_each_attempt():
    pool = pool_of(*(node(name, cpus=2) for name in "abc"))
    pool.handle(submitted(1, ranks="3:5"))
    assert len(pool.nodes_of(1)) == 5
    pool.run(1)

    for lost, left in (("a", ["b", "b", "c", "c"]), ("b", None)):
        pool.handle(events.Left(lost))
        pool.handle(events.DeclaredDead(lost))
        pool.end(1, code=143)
        if left:
            assert sorted(pool.nodes_of(1)) == left
            pool.run(1)

    assert len(pool.task(1).attempts) == 2 and "needs 3 ranks" in pool.why_waiting(1)
    assert started(pool.rejoin("a", keeper="second")) == [1] and len(pool.nodes_of(1)) == 4


def test_a_range_prefers_fewer_gpus_to_more_cpus_and_is_refused_only_by_its_least():
    pool = pool_of(node(cards=[gib(16)] * 2))

    pool.handle(submitted(1, ranks=(1, 8), gpu=1, device_policy="cuda-preferred"))

    assert pool.cards_of(1) == ["n1/0", "n1/1"]
    with pytest.raises(BadRequest, match="can never hold 3 ranks"):
        pool.handle(submitted(2, ranks="3:8", gpu=1))
