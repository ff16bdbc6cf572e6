"""What the scheduler and the keeper do with reports, with no process."""

from types import SimpleNamespace

from hirsel.model.messages import Ended, Measured, Results, Start
from hirsel.model.records import Exit
from hirsel.node.keeper.results import results_so_far
from rigs.core import node, pool_of, submitted


def running(**options):
    pool = pool_of(node("a"), node("b"))
    pool.handle(submitted(1, on="a", **options))
    pool.run(1)
    return pool


def test_a_new_name_is_stored_at_once_and_a_new_value_only_now_and_then():
    pool = running()

    def stored_after(seconds, **values):
        pool.now += seconds
        pool.report("a", Measured(pool.ticket(1), 0, Results(values)))
        return pool.task(1).results.values

    assert stored_after(1, loss=3) == stored_after(1, loss=2) == {"loss": 3}
    assert stored_after(10, loss=1) == {"loss": 1}
    assert stored_after(1, loss=0, f1=1) == {"loss": 0, "f1": 1}


def test_only_the_current_attempts_own_node_is_heard():
    pool = running(retries=1)
    first = pool.ticket(1)
    pool.report("b", Measured(first, 0, Results({"stranger": 1})))
    pool.report("a", Ended(first, 0, Exit(at=pool.now, code=1), results=Results({"loss": 1})))
    pool.report("a", Measured(first, 0, Results({"late": 1})))

    assert pool.task(1).results.values == {"loss": 1}


def test_the_limits_hold_for_all_of_a_gangs_ranks_together():
    pool = running(ranks=2)

    for rank in (0, 1):
        pool.report("a", Measured(pool.ticket(1), rank, Results({f"{rank}/{at}": 0 for at in range(600)})))

    assert len(pool.task(1).results.values) == 1000
    assert pool.task(1).attempt.warnings["results"].startswith("rank 1: its result '1/400' was not kept")


def test_a_controller_of_an_earlier_release_is_sent_no_message_that_it_lacks():
    def sent(**fields):
        start = Start(job=1, name="a", grant=1, tasks=[], places={}, **fields)
        return results_so_far(
            [SimpleNamespace(key=(1, 0), start=start, results=SimpleNamespace(snapshot=Results))]
        )

    assert (sent(), sent(takes_results=True)) == ([], [Measured(1, 0, Results())])
