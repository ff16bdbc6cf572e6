"""`--requeue-at-limit`, and the warnings for a job that will not recover as its owner hopes."""

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_REQUEUES
from hirsel.model.messages import Progressed
from hirsel.model.records import Progress, StopRequest
from hirsel.scheduling.lifecycle.job_warnings import NO_CHECKPOINT, task_warnings
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, started, submitted

LIMIT = StopRequest("time", "it ran out of time")


def running(**options):
    pool = pool_of(node())
    pool.handle(submitted(1, **options))
    pool.run(1)
    return pool


def warnings(pool):
    return task_warnings(pool.core.state, pool.jobs[1], pool.task(1))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_passes_its_limit_for_as_long_as_it_saves_newer_checkpoints(ranks):
    pool = running(time="1d", requeue_at_limit=True, ranks=ranks, retries=0)

    for step in range(1, MAX_REQUEUES + 3):
        assert started(pool.end(1, halt=LIMIT, progress=Progress(committed=step))) == [1]
        pool.run(1)
    assert warnings(pool) == []
    pool.end(1, halt=LIMIT, progress=Progress(resumed=step, committed=step))

    assert pool.ending(1) == (
        "failed",
        "it ran out of time; it saved no newer checkpoint, so it is not requeued",
    )


def test_only_the_time_limit_requeues_and_only_a_job_that_asks_and_is_still_wanted():
    saved = Progress(committed=5)
    plain, idle, cancelled = running(time="1d"), *(running(time="1d", requeue_at_limit=True) for _ in "ab")
    cancelled.handle(events.Cancelled(1, None, "it was cancelled by ada", None))

    plain.end(1, halt=LIMIT, progress=saved)
    idle.end(1, halt=StopRequest("idle", "its GPU sat idle"), progress=saved)
    cancelled.end(1, halt=LIMIT, progress=saved)

    assert [pool.task(1).state for pool in (plain, idle, cancelled)] == ["failed", "failed", "cancelled"]
    with pytest.raises(BadRequest, match="contradict"):
        submitted(1, requeue_at_limit=True, no_requeue=True)


@pytest.mark.parametrize(("progress", "said"), [(None, [NO_CHECKPOINT]), (Progress(committed=3), [])])
def test_a_requeue_with_no_checkpoint_is_warned_of(progress, said):
    pool = running()
    assert warnings(pool) == []

    pool.end(1, code=143, halt=StopRequest("fault", "it was preempted"), progress=progress)

    assert warnings(pool) == said


def test_stall_after_says_when_it_has_no_steps_to_watch():
    pool = running(stall_after="1m")
    pool.wait(30)
    assert warnings(pool) == []
    pool.wait(40)
    assert warnings(pool)[0].startswith("--stall-after 1m has no steps to watch")
    pool.report("n1", Progressed(pool.ticket(1), Progress(step=0, reached=0)))
    assert warnings(pool) == []

    short = running(stall_after="1h")
    short.end(1)
    assert "no steps to watch" in warnings(short)[0]
