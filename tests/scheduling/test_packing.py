"""Placement that minds fragments: what it prefers, and that it never refuses what fits."""

import contextlib
import random

import pytest
from msgspec.structs import replace

from hirsel.devices.simulated.cards import new_card
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import build_spec, parse_gpu
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.scheduling.placement.candidates import Candidates
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.placement.node_shapes import card_shape
from hirsel.scheduling.placement.workload_mix import DECAY_AFTER_RANKS, MAX_KINDS, WorkloadMix
from hirsel.scheduling.policy import backfill
from hirsel.scheduling.resources.capacity import Capacity, CardCapacity, allows
from hirsel.scheduling.state import events
from rigs.core import card, check_fits, gib, mib, node, pool_of, stranger, submitted


def needs_of(**options):
    return build_spec(options, "job").needs


def taught(pool, **options):
    pool.core.state.packer.learn(needs_of(**options), 100)
    return pool


@pytest.mark.parametrize(("usual", "chosen"), [(0.4, "a"), (0.3, "b")])
def test_a_share_leaves_gaps_that_the_usual_job_fits(usual, chosen):
    pool = pool_of(node("a", cards=[gib(16)]), node("b", cards=[gib(16)]))
    pool.handle(submitted(1, gpu=0.65, on="a"))
    pool.handle(submitted(2, gpu=0.55, on="b"))
    taught(pool, gpu=usual).handle(submitted(3, gpu=0.1))

    assert pool.nodes_of(3) == [chosen]


def test_the_card_is_chosen_as_well_as_the_node():
    pool = pool_of(node(cards=[gib(16)] * 2))
    pool.handle(submitted(1, gpu=0.65))
    pool.handle(submitted(2, gpu=0.55))
    taught(pool, gpu=0.3).handle(submitted(3, gpu=0.1))

    assert pool.cards_of(3) == pool.cards_of(2) != pool.cards_of(1)


@pytest.mark.parametrize(
    ("hungry", "usual"), [({"cpus": 14}, {"cpus": 4}), ({"mem": "60GB"}, {"mem": "16GB"})]
)
def test_a_hungry_job_does_not_strand_cards(hungry, usual):
    pool = pool_of(node("lean", cards=[gib(16)] * 4, cpus=16, mem=gib(64)), node("rich", cards=[gib(16)] * 4))
    taught(pool, gpu=1, **usual).handle(submitted(1, gpu=1, **hungry))
    pool.handle(submitted(2, **hungry))

    assert pool.nodes_of(1) == pool.nodes_of(2) == ["rich"]


@pytest.mark.parametrize(("wanted", "other"), [("t4", "a10"), ("a10", "t4")])
def test_a_model_that_jobs_insist_on_is_kept_for_them(wanted, other):
    pool = pool_of(*(node(model, cards=[card(gib(16), model)]) for model in ("t4", "a10")))
    taught(pool, gpu=1, gpu_model=wanted).handle(submitted(1, gpu=1))

    assert pool.nodes_of(1) == [other]


def test_a_new_pool_keeps_nodes_whole():
    pool = pool_of(*(node(name, cards=[gib(16)] * 4) for name in "abc"))
    pool.handle(submitted(1, gpu=1, on="b"))
    for job in (2, 3, 4):
        pool.handle(submitted(job, gpu=1))

    assert [pool.nodes_of(job) for job in (2, 3, 4)] == [["b"]] * 3


def test_a_size_takes_a_mig_instance_before_it_cuts_into_a_whole_card():
    pool = pool_of(node("plain", cards=[gib(40)]), node("mig", cards=[new_card("a100-40gb", "mig", 0, "")]))

    [chosen] = pool.core.state.packer.place(needs_of(gpu="4GB"), {})

    assert (chosen.node, chosen.leases[0].kind) == ("mig", "mig")


def test_the_mix_follows_a_change_of_habits():
    mix = WorkloadMix()
    for gpu in (0.3, 0.7):
        for _ in range(3 * DECAY_AFTER_RANKS // 64):
            mix.learn(needs_of(gpu=gpu), 64)
        kinds = mix.kinds()

    assert sum(part for kind, part in kinds.items() if kind.gpu.millionths == 700_000) > 0.9


def test_jobs_that_all_differ_are_summed_up_and_not_left_out():
    mix = WorkloadMix()
    for at in range(1000):
        mix.learn(ResourceRequest(gpu=GpuRequest(millionths=300_000), millicpus=1000 + at), 1)
    for _ in range(100):
        mix.learn(needs_of(gpu=1), 1)

    assert len(mix.kinds()) <= MAX_KINDS
    assert sum(part for kind, part in mix.kinds().items() if kind.gpu.millionths == 300_000) > 0.85


def random_options(dice, names):
    options = {"cpus": dice.choice([0.5, 1, 4, 12]), "mem": dice.choice(["1GB", "8GB", "40GB"])}
    if gpu := dice.choice([None, 1, 1, 2, 4, 0.1, 0.25, 0.5, 0.7, "3GB", "9GB", "20GB"]):
        options["gpu"] = gpu
        options |= dice.choice([{}, {}, {"gpu_model": "t4"}, {"device_policy": "cuda-preferred"}])
    return options | dice.choice([{}, {}, {}, {"on": dice.choice(names)}])


def random_node(dice, name):
    kinds = [card(gib(16)), card(gib(16) - 7), card(gib(24), "A10"), new_card("a100-40gb", "mig", 0, "")]
    cards = dice.choices(kinds, [8, 2, 4, 1], k=dice.choice([0, 1, 2, 4]))
    return node(name, cards=cards, cpus=dice.choice([8, 32]), mem=gib(dice.choice([32, 128])))


@pytest.mark.parametrize("seed", range(12))
def test_it_places_exactly_the_jobs_that_fit(seed):
    dice, names = random.Random(seed), ["n0"]
    pool = pool_of(node("n0", cards=[gib(16)] * 2))
    state = pool.core.state
    for job in range(1, 100):
        ledger, roll = state.nodes[dice.choice(names)], dice.random()
        running = [task.job for task in pool.tasks.values() if task.under_way]
        if roll < 0.1:
            names.append(f"n{job}")
            pool.handle(events.Joined(random_node(dice, names[-1])))
        elif roll < 0.2:
            pool.handle(events.Drained(ledger.id, not ledger.record.draining))
        elif roll < 0.3 and ledger.record.cards:
            pool.read(f"{ledger.id}/0", stranger(dice.choice([mib(100), gib(5)])))
        elif roll < 0.5 and running:
            pool.finish(dice.choice(running))
        elif state.packer.place(needs_of(**(options := random_options(dice, names))), {}):
            pool.handle(submitted(job, **options))

        now = ledger.free()
        less = Capacity(now.info, now.millicpus // 2, now.memory_bytes, now.cards[1:], now.partitioners)
        for limited in ({}, {ledger.id: less}):
            needs = needs_of(**random_options(dice, names))
            capacities = {each.id: limited.get(each.id) or each.free() for each in state.candidates(needs)}
            ours, plain = state.packer.place(needs, limited), place(needs, list(capacities.values()))
            assert (ours is None) == (plain is None)
            for one in ours or ():
                assert len(one.leases) == len(plain[0].leases)
                held = state.nodes[one.node]
                check_fits(capacities[one.node].info, held.record.cards, [*held.places(), one])
                assert capacities[one.node].ranks_that_fit(needs if one.leases else replace(needs, gpu=None))
            if state.packer.admits_ever(needs):
                assert place(needs, [each.total() for each in state.members()])


def test_a_node_that_is_gone_admits_nothing():
    pool = pool_of(node("large", cards=[gib(80)]), node("small", cards=[gib(16)]))
    packer = pool.core.state.packer
    assert packer.admits_ever(needs_of(gpu="40GB"))

    pool.handle(events.Removed("large"))

    assert not packer.admits_ever(needs_of(gpu="40GB"))
    with pytest.raises(BadRequest):
        pool.handle(submitted(1, gpu="40GB"))


@pytest.mark.parametrize("seed", range(4))
def test_a_cards_shape_serves_exactly_what_its_capacity_does(seed):
    dice, answers = random.Random(seed), set()
    for _ in range(500):
        size, slack = dice.choice([gib(16), gib(16) - 7, 1]), dice.choice([0, 1, mib(200)])
        gpu = parse_gpu(dice.choice([1, 2, 0.001, 0.25, 0.5, "1MB", "8GB", "16GB"]))
        edge = gpu.bytes_on(size) - dice.choice([0, slack])
        free = dice.choice([edge - 1, edge, edge + 1, -slack, 0, size, dice.randint(-size, size)])
        capacity = CardCapacity(
            card(size, dice.choice(["Tesla T4", "A10"])), free, dice.random() < 0.5, slack
        )
        capacity.desktop_bytes = dice.choice([0, 0, size // 16])
        gpu = replace(gpu, models=dice.choice([(), (), ("t4",)]))
        needs = ResourceRequest(gpu=gpu, models=dice.choice([(), (), ("t4",), ("a10",)]))

        serves = card_shape(capacity).serves(gpu, needs.models)

        assert serves == (allows(needs, capacity.card) and capacity.shares(gpu) > 0), (capacity, needs)
        answers.add(serves)
    assert answers == {True, False}


def test_a_rival_that_is_sure_is_one_when_the_places_are_worked_out():
    sure = 0
    for seed in range(5):
        dice, names = random.Random(seed), ["n0", "n1", "n2"]
        pool = pool_of(*(random_node(dice, name) for name in names))
        state = pool.core.state
        for job in range(1, 60):
            with contextlib.suppress(BadRequest):
                pool.handle(submitted(job, **random_options(dice, names), ranks=dice.choice([1, 1, 2])))
        for job in (entry.job for entry in state.jobs.values() if entry.wants_places):
            among = Candidates(state.candidates(job.spec.needs))
            if backfill.surely_has_rival(state.plan.holds, job.spec.needs, among):
                sure += 1
                reservation = backfill.untimed(state, job, among.nodes, state.plan.holds)
                assert reservation is None or backfill.has_rival(
                    state, state.plan.holds, reservation, among
                ), (seed, job)
    assert sure > 20
