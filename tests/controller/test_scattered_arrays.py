"""The store gives back a scattered array's job exactly, though it does not write it for each task."""

import contextlib
import random

import pytest
from msgspec import msgpack

from hirsel.controller.store.database import Database
from hirsel.controller.store.records import Store
from hirsel.model.errors import StoreFailed
from hirsel.model.jobs import array_indices
from hirsel.model.records import Job
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, submitted

ARRAY = ",".join(f"{at * 10}-{at * 10 + 2 * (at % 3)}:2" for at in range(70))


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Database(str(tmp_path / "pool.db"))) as database:
        database.sql.execute("PRAGMA synchronous = OFF")
        yield Store(database)


@pytest.fixture
def pool(store, monkeypatch):
    """A pool that runs the array as job 1, and saves each of its changes in `store`."""
    pool = pool_of(node(cpus=3))
    take_changes = pool.core.take_changes

    def save():
        store.save(changes := take_changes(), 0)
        return changes

    monkeypatch.setattr(pool.core, "take_changes", save)
    pool.handle(submitted(1, array=ARRAY))
    return pool


def record(database):
    return msgpack.decode(database.value("SELECT record FROM jobs"), type=Job)


@pytest.mark.parametrize("seed", range(4))
def test_the_job_is_read_back_exactly_whatever_is_done_to_it(pool, store, seed):
    dice, steps = random.Random(seed), 0
    while pool.jobs[1].unfinished:
        job, roll = pool.jobs[1], dice.random() if (steps := steps + 1) < 120 else 1
        running = [task for task in pool.tasks.values() if task.under_way]
        if roll < 0.1 and job.fresh:
            pool.handle(events.Cancelled(1, dice.choice(list(array_indices.each(job.fresh))), "no"))
        elif roll < 0.15 and running:
            pool.handle(events.Cancelled(1, running[0].index, "no"))
        elif roll < 0.2:
            pool.retry(1)
        elif roll < 0.25:
            pool.update(1, priority=steps)
        elif roll < 0.3 or not running:
            pool.handle(events.Held(1, not job.held))
        else:
            pool.finish(1, dice.choice(running).index, code=dice.choice([0, 0, 1]))

        assert store.job(1) == pool.jobs[1]
        assert Store(store.database).jobs(0, 10) == [pool.jobs[1]]
    assert record(store.database) == pool.jobs[1]


def test_a_task_does_not_write_the_record_but_closing_the_store_does(pool, store, tmp_path):
    pool.finish(1, 0)
    before = record(store.database)

    pool.finish(1, 10)

    assert record(store.database) == before != pool.jobs[1]
    store.database.close()
    with contextlib.closing(Database(str(tmp_path / "pool.db"))) as database:
        assert record(database) == pool.jobs[1]


def test_a_change_whose_commit_failed_is_written_when_it_is_made_again(pool, store):
    store.database.sql.execute("PRAGMA query_only = ON")
    with pytest.raises(StoreFailed):
        pool.handle(events.Held(1, True))
    store.database.sql.execute("PRAGMA query_only = OFF")

    pool.handle(events.Held(1, True))

    assert store.job(1).held
