"""The NVML monitor, through the real binding and a real child, against the stand-in library."""

import asyncio
import ctypes.util
import os
import subprocess

import psutil
import pytest

from hirsel.devices import MakeInstance
from hirsel.model.gpus.cards import Card, GpuProcess
from hirsel.model.units import GIB, MIB
from rigs.probing import health, said


def test_a_card_is_read_in_full(nvml, probing):
    card = nvml.add_card(
        model="Tesla T4", total_bytes=15_360 * MIB, reserved_bytes=448 * MIB, pci="0000000A:00:1E.0"
    )
    card.set(utilization=73, temperature=64, power_watts=41.25, power_limit_watts=70, extra_used_bytes=MIB)
    card.set_processes({200: 2 * GIB}, graphics={100: 4 * MIB})
    nvml.set(driver_version="570.148.08", cuda=12080)

    survey = probing().read()

    assert survey.cards == (
        Card(
            uuid=card.uuid,
            model="Tesla T4",
            memory_bytes=14_912 * MIB,
            total_bytes=15_360 * MIB,
            cuda_index=0,
            pci_address="000a:00:1e.0",
            used_bytes=2 * GIB + 5 * MIB,
            utilization=73,
            temperature_celsius=64,
            power_watts=41.25,
            power_limit_watts=70,
            driver_version="570.148.08",
            cuda_version="12.8",
            processes=(
                GpuProcess(pid=100, memory_bytes=4 * MIB, graphics=True),
                GpuProcess(pid=200, memory_bytes=2 * GIB),
            ),
        ),
    )
    assert "driver 570.148.08, CUDA 12.8, 1 card" in said(survey, "ok")


def test_a_process_that_draws_and_computes_is_listed_once_and_a_size_may_be_unknown(nvml, probing):
    nvml.add_card().set_processes({1: GIB, 2: None, 3: 0}, graphics={1: GIB})

    assert probing().read().cards[0].processes == (
        GpuProcess(pid=1, memory_bytes=GIB, also_graphics=True),
        GpuProcess(pid=2),
        GpuProcess(pid=3),
    )


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ({1: 97, 2: 0}, [97, 0]),
        ({1: 40, 999: 57}, [40, None]),  # the pid that is not listed may be the second's own, on the host
        ({}, [None, None]),  # nothing explains the card's utilisation
        (None, [None, None]),
    ],
)
def test_utilisation_is_read_by_process_where_the_samples_can_be_trusted(nvml, probing, samples, expected):
    nvml.add_card(utilization=97, process_utilization=samples, compute={1: GIB, 2: GIB})

    assert [process.utilization for process in probing().read().cards[0].processes] == expected


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"compute": {2**22 + 5: GIB}}, "pids that do not exist here"),
        ({"compute": {os.getpid(): 0}}, "no size"),
        ({"graphics": {2**22 + 5: None}}, "no size"),
        ({"lists_processes": False}, "lists no processes"),
    ],
)
def test_a_card_whose_processes_cannot_be_measured_is_warned_of(nvml, probing, fields, why):
    nvml.add_card(compute={os.getpid(): GIB})
    nvml.add_card(**fields)

    [warning] = said(probing().read(), "warning").splitlines()

    assert warning.startswith("card 1 shares: shares are not being enforced") and why in warning


def test_a_process_that_is_listed_after_its_end_is_not_taken_for_the_hosts(nvml, probing):
    probe = probing()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        nvml.add_card(compute={process.pid: GIB})
        probe.read()

    assert not said(probe.read(), "warning")


def test_in_a_container_the_list_of_processes_is_partial(nvml, probing, monkeypatch):
    monkeypatch.setattr("hirsel.node.probe.visibility.in_container", lambda: True)
    nvml.add_card()

    survey = probing().read()

    assert survey.cards[0].process_list == "partial" and "in a container" in said(survey, "note")


def test_a_card_that_is_a_numa_node_keeps_pages(nvml, probing):
    for numa_node in (None, 0, 2**32 - 1):
        nvml.add_card(numa_node=numa_node)

    assert [card.keeps_pages for card in probing().read().cards] == [False, True, False]


def test_a_prohibited_card_is_unhealthy_until_its_mode_changes_and_cuda_still_counts_it(nvml, probing):
    cards = [nvml.add_card(compute_mode=mode) for mode in ("prohibited", "exclusive", None)]
    probe = probing()

    survey = probe.read()

    assert [(each.healthy, each.exclusive, each.cuda_index) for each in survey.cards] == [
        (False, False, 0),
        (True, True, 1),
        (True, False, 2),
    ]
    assert "--compute-mode=DEFAULT" in said(survey, "error") and "one rank at a time" in said(survey, "note")
    cards[0].set(compute_mode="default")
    assert all(health(probe.read()))


def test_an_instance_gets_the_compute_profile_with_the_most_multiprocessors(nvml, probing):
    card = nvml.add_card().enable_mig("h100-80gb")
    probe = probing()
    [seen] = probe.read().cards

    for profile, start in (("1g.20gb", 0), ("1g.10gb", 2), ("3g.40gb", 4)):
        asyncio.run(probe.probe.change(seen, MakeInstance(seen.profile(profile).at(start))))

    assert card.compute_profiles() == {0: 7, 2: 0, 4: 2}


def test_advice_to_reset_a_card_or_to_switch_mig_on_says_to_stop_the_pool(nvml, probing):
    cards = [nvml.add_card(mig_mode=False), nvml.add_card(), nvml.add_card(), nvml.add_card()]
    probe = probing()
    probe.read()

    cards[1].raise_xid(48)
    cards[2].set(fault="reset_required")
    cards[3].set(fault="crash")

    survey = probe.read()
    told = [each.subject for each in survey.findings if "`hirsel down`" in f"{each.text} {each.advice}"]
    assert told == ["card 0", "card 1", "card 2", "card 3"]


def test_only_the_xids_that_nvidias_catalogue_blames_on_the_card_take_it_out(nvml, probing):
    restart = [8, 11, 25, 39, 40, 41, 60, 70, 71, 72, 75, 76, 77, 80, *range(82, 87), 88, 89]
    restart += [*range(96, 106), *range(126, 136), 139]
    ignore = [37, 38, 44, 66, 67, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161]
    raised = [restart, ignore, [74], [81], [95], [136], [140]]
    cards = [nvml.add_card() for _ in raised]
    probe = probing()
    probe.read()

    for card, xids in zip(cards, raised, strict=True):
        card.set(xids=xids)

    survey = probe.read()
    assert health(survey) == [True, True] + [False] * 5
    assert "card 0: reported XID" in said(survey, "note") and "card 1: reported" not in said(survey, "note")


def test_an_unsupported_reading_is_none_and_no_sickness(nvml, probing):
    errors = {"nvmlDeviceGetPowerUsage": "unknown", "nvmlDeviceRegisterEvents": "not_supported"}
    nvml.add_card(utilization=None, temperature=None, power_limit_watts=None, pci=None, errors=errors)

    survey = probing().read()

    [card] = survey.cards
    assert card.healthy
    assert {card.utilization, card.temperature_celsius, card.power_watts, card.pci_address} == {None}
    assert "reports no XIDs" in said(survey, "note")


def test_an_old_driver_is_read_through_older_symbols(driver, probing):
    nvml = driver(old_driver=True)
    nvml.set(cuda=11040)
    nvml.add_card(total_bytes=16 * GIB, reserved_bytes=GIB).set_processes({7: 2 * GIB})

    [card] = probing().read().cards

    assert (card.total_bytes, card.memory_bytes, card.used_bytes) == (15 * GIB, 15 * GIB, 2 * GIB)
    assert card.processes == (GpuProcess(pid=7, memory_bytes=2 * GIB),)
    assert card.cuda_version == "11.4"


def test_an_integrated_gpu_offers_the_memory_of_the_system(nvml, probing):
    nvml.add_card(model="NVIDIA GB10", total_bytes=None).set_processes({7: GIB})

    survey = probing().read()

    assert survey.cards[0].memory_bytes == psutil.virtual_memory().total
    assert survey.cards[0].used_bytes == GIB and survey.cards[0].integrated
    assert "no memory of its own" in said(survey, "note")


def test_a_card_in_mig_mode_shows_the_processes_of_its_instances(nvml, probing):
    nvml.add_card(mig_mode=False)
    card = nvml.add_card(utilization=50)
    card.add_instance(0).set_processes({1: GIB})
    card.add_instance(4).set_processes({2: GIB})

    survey = probing().read()

    assert [(each.mig_mode, each.utilization) for each in survey.cards] == [(False, 0), (True, None)]
    assert [process.pid for process in survey.cards[1].processes] == [1, 2]
    assert [each.cuda_index for each in survey.cards] == [0, None]
    instances = survey.cards[1].instances
    assert [(each.profile, each.memory_bytes) for each in instances] == [("1g.10gb", 9728 * 2**20)] * 2
    assert [process.instance for process in survey.cards[1].processes] == [each.uuid for each in instances]
    assert "offers only the MIG instances that it has: 1g.10gb, 1g.10gb" in said(survey, "note")


def test_a_card_in_mig_mode_may_hide_its_memory(nvml, probing):
    functions = ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"]
    nvml.add_card(mig_mode=True, errors=dict.fromkeys(functions, "no_permission"))

    survey = probing().read()

    [card] = survey.cards
    assert (card.healthy, card.memory_bytes, card.used_bytes) == (True, 0, None)
    assert "MIG mode with no instance" in said(survey, "warning")


def test_nvlink_peers_are_direct_or_through_a_switch(nvml, probing):
    a, b, c, d, e, _ = (nvml.add_card() for _ in range(6))
    a.set(links=[b, b])
    b.set(links=[a, a, c])
    c.set(links=[b])
    d.set(links=["switch"])
    e.set(links=["switch", "switch"])

    peers = [card.nvlink_peers for card in probing().read().cards]

    assert peers == [(b.uuid,), (a.uuid, c.uuid), (b.uuid,), (e.uuid,), (d.uuid,), ()]


def test_a_forbidden_card_is_left_out_and_not_counted_by_cuda(nvml, probing, monkeypatch):
    nvml.add_card(fault="no_permission")
    ours = nvml.add_card()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    survey = probing().read()

    assert [(card.uuid, card.index, card.cuda_index) for card in survey.cards] == [(ours.uuid, 1, None)]
    assert "may not use the card" in said(survey, "note")
    assert not said(survey, "error")


def test_a_card_that_becomes_forbidden_stays_as_unhealthy(nvml, probing):
    card = nvml.add_card()
    probe = probing()
    probe.read()

    card.set(fault="no_permission")
    assert health(probe.read()) == [False]
    card.set(fault=None)
    assert health(probe.read()) == [True]


def test_with_no_library_it_is_a_cpu_node_until_one_is_installed(driver, probing):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("the real NVML library is installed")
    nvml = driver(installed=False)
    nvml.add_card()
    probe = probing()

    survey = probe.read()
    assert survey.cards == ()
    assert "install their driver" in said(survey, "note")
    assert not said(survey, "error")

    nvml.install()
    assert health(probe.read()) == [True]


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("driver_not_loaded", "modprobe nvidia"),
        ("lib_rm_version_mismatch", "Reboot"),
        ("no_permission", "/dev/nvidia"),
        ("not_ready", "NVML error 27"),
    ],
)
def test_a_driver_that_does_not_open_is_explained_and_tried_again(nvml, probing, error, advice):
    nvml.add_card()
    nvml.set(init_error=error)
    probe = probing()

    survey = probe.read()
    assert survey.cards == ()
    assert advice in said(survey, "error")

    nvml.set(init_error=None)
    assert not said(probe.until(lambda survey: health(survey) == [True]), "error")


def test_a_driver_that_goes_away_leaves_its_cards_unhealthy(nvml, probing):
    card = nvml.add_card()
    probe = probing()
    probe.read()

    nvml.set(init_error="driver_not_loaded")
    [gone] = probe.read().cards
    assert (gone.uuid, gone.used_bytes) == (card.uuid, None)
    assert "not loaded" in gone.problem

    nvml.set(init_error=None, driver_version="595.91.07")
    assert probe.until(lambda survey: health(survey) == [True]).cards[0].driver_version == "595.91.07"


def test_a_fault_xid_holds_until_it_is_cleared(nvml, probing):
    nvml.add_card()
    card = nvml.add_card()
    probe = probing()
    probe.read()

    card.raise_xid(48)
    card.raise_xid(64)
    assert health(probe.read()) == [True, False]
    survey = probe.read()
    assert "XID 48" in survey.cards[1].problem
    assert survey.cards[1].utilization == 0
    assert f"hirsel clear {card.uuid}" in said(survey, "error")

    probe.probe.clear(card.uuid)
    assert health(probe.read()) == [True, True]


@pytest.mark.parametrize("fault", ["lost", "hang"])
def test_the_xid_of_a_card_that_stops_answering_is_kept(nvml, probing, fault):
    card = nvml.add_card()
    probe = probing()
    probe.read()

    card.set(fault=fault, xids=[79])

    assert "XID 79" in probe.read().cards[0].problem


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, True, False]),
        ({"fault_xids": [31]}, [False, True, False]),
        ({"harmless_xids": [119]}, [True, False, True]),
        ({"application_xids": [119]}, [False, True, True]),
    ],
)
def test_the_classes_of_xids_follow_the_config(nvml, probing, options, expected):
    cards = {xid: nvml.add_card() for xid in (31, 63, 119)}
    probe = probing(options={"nvml": options})
    probe.read()

    for xid, card in cards.items():
        card.raise_xid(xid)

    survey = probe.read()
    assert health(survey) == expected
    assert ("card 0: reported XID 31" in said(survey, "note")) == expected[0]
    assert "XID 63" not in said(survey, "note")
