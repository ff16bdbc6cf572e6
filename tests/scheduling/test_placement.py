"""Where a lone rank goes, and why it waits when there is no room."""

import pytest

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.messages import Reading, Returned, Start
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.memo import MAX_ANSWERS
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, sent, started, submitted


def test_a_share_never_spans_cards():
    pool = pool_of(node(cards=[gib(16), gib(16)]))
    pool.handle(submitted(1, gpu="12GB"))
    pool.handle(submitted(2, gpu="12GB"))

    assert pool.handle(submitted(3, gpu="8GB")) == []
    assert pool.why_waiting(3) == "needs 8 GiB on one card; the most free is 4 GiB"


def test_an_order_carries_the_lease_and_the_jobs_rules():
    pool = pool_of(node(cards=[gib(16)]))

    [(name, start)] = pool.handle(submitted(1, gpu="10GB", cpus=2, mem="1GB", time="1h", grace="5s"))

    assert name == "n1"
    assert start.places[0].leases == (DeviceAssignment("n1/0", "n1/0", "share", gib(10)),)
    assert (start.places[0].millicpus, start.places[0].memory_bytes) == (2000, gib(1))
    assert (start.job, start.tasks[0].attempt, start.time_limit, start.grace) == (1, 1, 3600, 5)


def test_shares_fill_a_cut_card_and_leave_the_other_whole():
    pool = pool_of(node(cards=[gib(16), gib(16)]))
    for job in (1, 2, 3, 4):
        pool.handle(submitted(job, gpu="4GB"))

    assert started(pool.handle(submitted(5, gpu=1))) == [5]
    assert [pool.cards_of(job) for job in (1, 2, 3, 4, 5)] == [["n1/0"]] * 4 + [["n1/1"]]


def test_a_share_takes_the_smallest_card_that_holds_it():
    pool = pool_of(node("large", cards=[gib(80)]), node("small", cards=[gib(8), gib(16)]))
    pool.handle(submitted(1, gpu="10GB"))

    assert pool.cards_of(1) == ["small/1"]


@pytest.mark.parametrize(("fraction", "fitting"), [(0.5, 2), (1 / 3, 3), (0.25, 4), (0.1, 10), (0.6, 1)])
def test_fractions_add_up_to_a_card(fraction, fitting):
    pool = pool_of(node(cards=[gib(16) - 12345]))

    assert len(pool.handle(submitted(1, gpu=fraction, array="0-19"))) == fitting


def test_a_whole_card_is_shared_with_nobody():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu="1GB"))

    assert pool.handle(submitted(2, gpu=1)) == []
    assert pool.why_waiting(2) == "needs 1 whole card; none is free"
    assert started(pool.finish(1)) == [2]
    assert pool.handle(submitted(3, gpu="1MB")) == []


def test_a_ranks_whole_cards_are_on_one_node():
    pool = pool_of(node("a", cards=[gib(16)] * 2), node("b", cards=[gib(16)] * 2))
    pool.handle(submitted(1, gpu=1, on="a"))
    pool.handle(submitted(2, gpu=1, on="b"))

    assert pool.handle(submitted(3, gpu=2)) == []
    assert pool.why_waiting(3) == "needs 2 whole cards; the most free on one node is 1"


@pytest.mark.parametrize(
    ("wanted", "index"), [("a100", 0), ("A100-80GB", 0), ("a10", 1), ("rtx3090", 2), ("h100,3090", 2)]
)
def test_models_match_by_whole_words(wanted, index):
    models = ["NVIDIA A100-SXM4-80GB", "NVIDIA A10", "NVIDIA GeForce RTX 3090"]
    pool = pool_of(node(cards=[card(gib(24), model) for model in models]))

    assert len(pool.handle(submitted(1, gpu_model=wanted, array="0-2"))) == 1
    assert pool.cards_of(1) == [f"n1/{index}"]


def test_cpus_are_counted_in_fractions():
    pool = pool_of(node(cpus=2))
    pool.handle(submitted(1, cpus=1.5))

    assert started(pool.handle(submitted(2, cpus=0.25))) == [2]
    assert pool.handle(submitted(3)) == []
    assert pool.why_waiting(3) == "needs 1 CPU; the most free is 0.25 CPUs"


def test_ram_is_counted():
    pool = pool_of(node(mem=gib(32)))
    pool.handle(submitted(1, mem="24GB"))

    assert pool.handle(submitted(2, mem="10GB")) == []
    assert pool.why_waiting(2) == "needs 10 GiB of RAM; the most free is 8 GiB"
    assert started(pool.finish(1)) == [2]


def test_a_free_card_is_no_use_without_a_cpu():
    pool = pool_of(node("gpus", cards=[gib(16)], cpus=1), node("cpus"))
    pool.handle(submitted(1, on="gpus"))

    assert pool.handle(submitted(2, gpu=1)) == []
    assert pool.why_waiting(2) == "needs 1 CPU; the most free is 0 CPUs"


def test_a_job_without_a_gpu_leaves_gpu_nodes_free():
    pool = pool_of(node("gpus", cards=[gib(16)], cpus=4), node("cpus", cpus=64))
    pool.handle(submitted(1))

    assert pool.nodes_of(1) == ["cpus"]


def test_cuda_preferred_takes_a_free_gpu_and_otherwise_the_cpu():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, device_policy="cuda-preferred"))
    pool.handle(submitted(2, device_policy="cuda-preferred"))

    assert (pool.cards_of(1), pool.cards_of(2)) == (["n1/0"], [])


def test_cuda_preferred_runs_in_a_pool_with_no_gpu():
    assert started(pool_of(node()).handle(submitted(1, gpu="10GB", device_policy="cuda-preferred"))) == [1]


def test_cpu_only_gets_no_card_even_with_gpu():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu=1, device_policy="cpu-only"))

    assert pool.cards_of(1) == []


def test_a_node_with_a_full_disk_takes_no_jobs_until_it_has_room():
    hello = node()
    pool = pool_of(hello)
    pool.handle(submitted(1))

    assert sent(pool.report("n1", Returned(pool.ticket(1), "No space left on device")), Start) == []
    assert pool.why_waiting(1) == "node n1 has no room for logs (No space left on device)"
    assert started(pool.report("n1", Reading(hello.reading.survey))) == [1]
    assert pool.task(1).attempt.number == 1


def test_a_closing_pool_starts_nothing_more():
    pool = pool_of(node(cpus=1))
    pool.handle(submitted(1))
    pool.handle(submitted(2))
    pool.handle(events.Closing())

    assert started(pool.finish(1)) == []
    assert pool.why_waiting(2) == "the pool is going down"


def test_a_nodes_remembered_answers_stay_right_and_few_however_many_sizes_ask():
    capacity = pool_of(node(mem=MAX_ANSWERS)).core.state.nodes["n1"].free()

    for size in [*range(1, 2 * MAX_ANSWERS)] * 2:
        assert capacity.ranks_that_fit(ResourceRequest(memory_bytes=size)) == (size <= MAX_ANSWERS)

    assert len(capacity._answers) == MAX_ANSWERS
