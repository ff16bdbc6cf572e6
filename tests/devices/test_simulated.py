"""Simulated cards, through a real child."""

from hirsel.model.units import MIB


def simulate(probing, cards, **more):
    return probing(monitors=("simulated",), options={"simulated": {"cards": cards}}, **more).read().cards


def test_cards_have_the_memory_of_real_ones_less_the_reserve(probing):
    cards = simulate(probing, "A100-80GB:2, t4,h100-80gb")

    assert [(card.index, card.model, card.memory_bytes // MIB) for card in cards] == [
        (0, "A100-80GB", 81_051),
        (1, "A100-80GB", 81_051),
        (2, "T4", 14_912),
        (3, "H100-80GB", 81_079),
    ]
    assert {(card.simulated, card.used_bytes, card.utilization) for card in cards} == {(True, 0, 0)}


def test_uuids_are_stable_for_a_node_and_differ_between_nodes(probing):
    first, again, other = ([card.uuid for card in simulate(probing, "t4:2", seed=seed)] for seed in "aab")

    assert first == again
    assert len({*first, *other}) == 4
    assert all(uuid.startswith("GPU-") for uuid in first)


def test_simulated_cards_are_never_a_fallback(nvml, probing):
    assert probing(options={"simulated": {"cards": "t4"}}).read().cards == ()


def test_cuda_visible_devices_applies_to_them(probing, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")

    assert [(card.model, card.cuda_index) for card in simulate(probing, "t4,a30")] == [("A30", 1)]


def test_the_largest_node_is_read_whole(probing):
    assert len({card.uuid for card in simulate(probing, "v100-32gb:256")}) == 256
