"""A waiting job is told whose end would make room for it."""

from rigs.core import card, gib, node, pool_of, started, submitted


def pool_with(nodes, *jobs):
    pool = pool_of(*nodes)
    for id, options in enumerate(jobs, 1):
        pool.handle(submitted(id, **options))
    return pool


def said(pool, job):
    blockers = pool.core.who_blocks(job)
    return blockers and blockers.text.removeprefix("the end of ").removesuffix(" would make room")


def test_only_the_holders_of_cards_that_would_do_are_named():
    cards = [card(gib(80), "A100"), card(gib(80), "A100"), card(gib(16))]
    big, small = {"gpu": "1", "gpu_model": "a100"}, {"gpu": "1", "gpu_model": "t4"}
    pool = pool_with([node(cards=cards)], {}, small, big, big, {"gpu": "40GB"}, small, big | {"gpu": "2"})

    assert [said(pool, job) for job in (5, 6, 7)] == ["job 3 or 4", "job 2", "jobs 3 and 4"]
    assert pool.core.who_blocks(5).jobs == ["3", "4"]
    assert started(pool.finish(3)) == [5]
    assert said(pool, 7) == "jobs 4 and 5"


def test_of_shares_only_those_that_leave_enough_are_named():
    shares = ({"gpu": f"{size}GB"} for size in (2, 8, 4, 7, 13, 16))
    pool = pool_with([node(cards=[gib(16)])], *shares)

    assert [said(pool, job) for job in (4, 5, 6)] == ["job 2", "jobs 2 and 3", "jobs 1, 2 and 3"]


def test_a_free_card_with_no_cpu_beside_it_waits_for_the_holder_of_the_cpus():
    pool = pool_with([node(cards=[gib(16)], cpus=4)], {"cpus": "4"}, {"gpu": "1"})

    assert said(pool, 2) == "job 1"


def test_tasks_are_named_and_a_long_list_is_cut():
    nodes = [node(name, cards=[gib(16)] * 4) for name in ("a", "b")]
    pool = pool_with(nodes, {"gpu": "1", "array": "0-7"}, {"gpu": "1"}, {"gpu": "1", "ranks": 8})

    assert said(pool, 2).startswith("job 1.") and said(pool, 2).endswith(" or another")
    assert said(pool, 3) == "jobs 1.0, 1.1, 1.2, 1.3, 1.4 and 3 more"


def test_nobody_is_named_where_no_end_would_help():
    one = {"gpu": "1"}
    pool = pool_with([node(cards=[gib(16)] * 2)], one, {"gpu": "2"}, one, one | {"after": "1"})
    assert [said(pool, job) for job in (2, 3, 4)] == ["job 1", None, None]

    pool.read(*{"n1/0", "n1/1"} - set(pool.cards_of(1)), problem="it fell off the bus")
    assert said(pool, 2) is None


def test_a_listing_is_told_of_only_its_first_twenty_different_requests():
    shares = [{"gpu": f"{size}MB"} for size in (*range(1000, 4000, 100), 1000)]
    pool, asked = pool_with([node(cards=[gib(16)])], {"gpu": "1"}, *shares), set()

    told = [job for job in range(2, 33) if pool.core.who_blocks(job, None, asked)]
    assert told == [*range(2, 22), 32]
    assert said(pool, 31) == "job 1"
