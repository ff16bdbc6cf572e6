"""A card or driver that is lost, hangs or crashes, through real children."""

import asyncio
import time

import pytest

from hirsel.node.probe import probe as probe_module
from hirsel.node.probe.process import Child
from rigs.probing import DEADLINE, children, eventually, health, said

FAULTS = {"lost": "is lost", "hang": "no answer within 1 s", "crash": "crashed", "unknown": "NVML error 999"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sick_card_keeps_its_identity_and_recovers(nvml, probing, fault):
    _, sick, last = (nvml.add_card() for _ in range(3))
    probe = probing()
    before = probe.read().cards

    sick.set(fault=fault)
    last.set(utilization=90)
    survey = probe.read()

    assert health(survey) == [True, False, True]
    assert FAULTS[fault] in survey.cards[1].problem
    assert [(c.uuid, c.index, c.memory_bytes) for c in survey.cards] == [
        (c.uuid, c.index, c.memory_bytes) for c in before
    ]
    assert [(c.utilization, c.cuda_index) for c in survey.cards] == [(0, 0), (None, None), (90, None)]
    assert f"hirsel clear {sick.uuid}" in said(survey, "error")

    sick.set(fault=None)
    assert [c.cuda_index for c in probe.until(lambda survey: all(health(survey))).cards] == [0, 1, 2]


@pytest.mark.parametrize("fault", ["lost", "hang", "crash"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_card_that_never_answered_holds_its_place(nvml, probing, fault, place):
    cards = [nvml.add_card() for _ in range(3)]
    cards[place].set(fault=fault)
    probe = probing()

    survey = probe.read()
    assert health(survey) == [index != place for index in range(3)]
    assert (survey.cards[place].memory_bytes, survey.cards[2].index) == (0, 2)

    cards[place].set(fault=None)
    survey = probe.until(lambda survey: all(health(survey)))
    assert [card.uuid for card in survey.cards] == [card.uuid for card in cards]


def test_retries_of_a_hung_card_do_not_hold_up_the_others(nvml, probing):
    nvml.add_card(fault="hang")
    well = nvml.add_card()
    probe = probing()
    probe.read()
    readings, held_up = iter(range(1, 10**6)), []

    def read_at_once():
        well.set(temperature=next(readings))
        began = time.monotonic()
        assert probe.read().cards[1].temperature_celsius == well.temperature
        held_up.append(time.monotonic() - began > DEADLINE * 0.9)
        return len(nvml.hung_pids()) >= 3

    eventually(read_at_once)
    assert sum(held_up) < 2  # each of the two retries would hold one up; a busy machine may, but only rarely


def test_a_hang_does_not_block_the_event_loop(nvml, probing):
    nvml.add_card(fault="hang")
    probe = probing(deadline=600).probe

    async def scenario():
        reading = asyncio.create_task(probe.read())
        while not nvml.hung_pids():
            await asyncio.sleep(0.01)
        assert not reading.done()
        probe.close()
        await asyncio.wait_for(reading, 10)

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_a_driver_that_hangs_or_crashes_on_opening_spares_other_monitors(nvml, probing, fault):
    nvml.add_card()
    nvml.set(init_error=fault)
    probe = probing(monitors=("nvml", "simulated"), options={"simulated": {"cards": "t4"}}, deadline=0.5)

    survey = probe.read()
    assert [(card.simulated, card.healthy) for card in survey.cards] == [(True, True)]
    assert "the nvml monitor" in said(survey, "error")

    nvml.set(init_error=None)
    probe.until(lambda survey: health(survey) == [True, True])


def test_a_card_that_drops_off_the_list_stays_until_it_is_cleared(nvml, probing):
    cards = [nvml.add_card() for _ in range(3)]
    probe = probing()
    probe.read()

    cards[1].set(listed=False)
    survey = probe.read()
    assert [card.uuid for card in survey.cards] == [card.uuid for card in cards]
    assert health(survey) == [True, False, True]

    probe.probe.clear(cards[1].uuid)
    assert [card.uuid for card in probe.read().cards] == [cards[0].uuid, cards[2].uuid]


def test_clearing_tries_a_card_at_once(nvml, probing):
    card = nvml.add_card()
    probe = probing(deadline=600)
    probe.read()
    card.set(fault="lost")
    probe.read()

    probe.probe.clear(card.uuid)
    assert health(probe.read()) == [False]

    card.set(fault=None)
    probe.probe.clear(card.uuid)
    assert health(probe.read()) == [True]


@pytest.fixture
def unkillable(monkeypatch):
    """Children linger after they are killed, as those stuck in a driver do, until the list is emptied."""
    stuck = [True]
    reap = Child.reap
    monkeypatch.setattr(
        Child, "reap", lambda child, patience=0.0: not (stuck and child.failure) and reap(child, patience)
    )
    return stuck


def test_a_card_is_not_retried_while_a_child_is_stuck_in_it(nvml, unkillable, probing):
    sick = nvml.add_card(fault="hang")
    nvml.add_card()
    probe = probing(deadline=0.5)
    probe.read()

    sick.set(fault=None)
    long_overdue = time.monotonic() + 1.5
    probe.until(lambda survey: health(survey) != [False, True] or time.monotonic() > long_overdue)
    assert health(probe.read()) == [False, True]
    assert len(children()) == 2

    unkillable.clear()
    probe.until(lambda survey: health(survey) == [True, True])


def test_stuck_children_do_not_pile_up(nvml, unkillable, probing, monkeypatch):
    monkeypatch.setattr(probe_module, "MAX_UNKILLABLE", 2)
    for _ in range(4):
        nvml.add_card(fault="crash")

    survey = probing().read()

    assert len(children()) == 2
    assert health(survey) == [False] * 4
    assert "2 earlier ones are stuck" in said(survey, "error")
    unkillable.clear()
