"""Numbering, selection and back-off, with no process and no clock."""

import pytest

from hirsel.devices import Scan
from hirsel.devices.nvidia import NVIDIA
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.node.probe.health import Health
from hirsel.node.probe.protocol import Answered, Failed, Scanned, Target
from hirsel.node.probe.survey import survey_of
from rigs.probing import said


def card(uuid, pci, model="T4"):
    return Card(uuid=uuid, model=model, memory_bytes=1, total_bytes=1, pci_address=pci)


CARDS = (card("GPU-aa01", "0000:1a:00.0"), card("GPU-aa02", "0000:1b:00.0"), card("GPU-bb03", "0001:00:00.0"))


def seen(cards=CARDS, monitor="nvml", health=None):
    """After one round in which these cards answered, and each `None` did not."""
    health = health or Health(deadline=10)
    health.vendors["nvml"] = NVIDIA
    health.record(Scanned(Target(monitor), Scan(tuple(map(str, range(len(cards)))))), now=0)
    for key, each in enumerate(cards):
        target = Target(monitor, str(key))
        health.record(Answered(target, each) if each else Failed(target, "lost"), now=0)
    return health


def survey(health=None, environment=None, **settings):
    return survey_of(health or seen(), {}, DeviceSettings(**settings), environment or {})


def indices(survey):
    return [card.index for card in survey.cards]


def test_cards_are_numbered_in_pci_order_whatever_the_order_of_the_monitor():
    cards = survey(seen([card("GPU-far", "10000:00:00.0"), card("GPU-mid", "2000:00:00.0"), CARDS[0]])).cards

    assert [(each.uuid, each.index, each.cuda_index) for each in cards] == [
        ("GPU-aa01", 0, 0),
        ("GPU-mid", 1, 1),
        ("GPU-far", 2, 2),
    ]


@pytest.mark.parametrize(
    ("value", "offered", "warning"),
    [
        ("", [], ""),
        ("-1", [], ""),
        ("2, 0", [2, 0], ""),
        ("0,-1,1", [0], ""),
        ("GPU-aa02,GPU-b,0", [1, 2, 0], ""),
        ("1,7,2", [1], "'7' names no card"),
        ("1,first,2", [1], "'first' names no card"),
        ("2,GPU-aa,0", [2], "'GPU-aa' is ambiguous"),
        ("0,GPU-aa01,1", [0], "is a repeat"),
        ("MIG-1234", [], "names no card"),
        ("MIG-GPU-aa01/1/0", [], "names no card"),
    ],
)
def test_cuda_visible_devices(value, offered, warning):
    result = survey(environment={"CUDA_VISIBLE_DEVICES": value})

    assert indices(result) == [card.cuda_index for card in result.cards] == offered
    assert warning in said(result, "warning") if warning else not said(result, "warning")
    assert said(result, "note").count("CUDA_VISIBLE_DEVICES") == 3 - len(offered)


def test_a_jetson_is_named_with_the_prefix_that_its_uuid_lacks():
    health = seen([card("54d0709b-558d-5a59-9c65-0c5fc14a21a4", None)])

    assert indices(survey(health, {"CUDA_VISIBLE_DEVICES": "GPU-54d0709b"})) == [0]
    assert indices(survey(health, {"CUDA_VISIBLE_DEVICES": ""})) == []


def test_the_uuid_of_a_card_that_never_answered_does_not_hide_the_rest():
    result = survey(seen([None, *CARDS[1:]]), {"CUDA_VISIBLE_DEVICES": "GPU-aa01,GPU-bb03"})

    assert indices(result) == [2]


def test_indices_among_unlike_cards_are_warned_of_unless_they_are_in_pci_order():
    health = seen([CARDS[0], card("GPU-fast", "0000:ff:00.0", "H100")])
    visible = {"CUDA_VISIBLE_DEVICES": "0"}

    assert "PCI_BUS_ID" in said(survey(health, visible), "warning")
    assert not said(survey(health, visible | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}), "warning")


@pytest.mark.parametrize(
    ("settings", "offered", "warning"),
    [
        ({"offer": ()}, [], ""),
        ({"offer": ("2", "gpu-AA01")}, [0, 2], ""),
        ({"offer": ("00000000:1B:00.0", "bb")}, [1, 2], ""),
        ({"offer": ("0", "1"), "keep_back": ("1a:00.0",)}, [1], ""),
        ({"offer": ("0", "9")}, [0], "[node] cards: '9' matches no card"),
        ({"keep_back": ("",)}, [0, 1, 2], "[node] keep_back: '' matches no card"),
        ({"offer": ("GPU-aa",)}, [], "matches 2 cards"),
        ({"keep_back": ("GPU-aa",)}, [2], "matches 2 cards"),
    ],
)
def test_the_config_chooses_cards(settings, offered, warning):
    result = survey(**settings)

    assert indices(result) == offered
    assert warning in said(result, "warning") if warning else not said(result, "warning")
    assert said(result, "note").count("is not offered") == 3 - len(offered)


def test_the_config_cannot_offer_a_card_that_is_not_visible():
    assert indices(survey(environment={"CUDA_VISIBLE_DEVICES": "1,2"}, offer=("0", "1"))) == [1]


def test_a_card_stays_healthy_when_a_second_monitor_of_it_goes_down():
    health = seen([card("other", CARDS[0].pci_address)], "mdev", seen())

    health.record(Failed(Target("mdev"), "broken"), now=0)

    assert [(each.uuid, each.healthy) for each in survey(health).cards] == [(c.uuid, True) for c in CARDS]


def wait_after_failing(health, target, now):
    health.sicken(Failed(target, "lost"), now)
    return next(wait for wait in range(1000) if health.next_retry(now + wait, busy=()))


def test_the_wait_for_a_retry_doubles_up_to_a_minute():
    health, target = seen(), Target("nvml", "0")

    assert [wait_after_failing(health, target, now=0) for _ in range(7)] == [2, 4, 8, 16, 32, 60, 60]


def test_a_relapse_waits_longer_unless_the_card_was_long_well_or_was_cleared():
    health, target = seen(), Target("nvml", "0")
    wait_after_failing(health, target, now=0)

    health.cure(target)
    assert wait_after_failing(health, target, now=10) == 4
    health.cure(target)
    assert wait_after_failing(health, target, now=10_000) == 2
    health.forget(CARDS[0].uuid)
    assert wait_after_failing(health, target, now=10_001) == 2


def test_sick_cards_take_turns():
    health = seen([None, None])

    first = health.next_retry(100, busy=())
    health.sicken(Failed(first, "lost"), now=100)

    assert health.next_retry(200, busy=()) not in (first, None)
