"""No vGPU leaks while its card cannot be read, or the journal cannot be written."""

import asyncio
import contextlib
import errno
import os
import sys

import psutil
import pytest
from msgspec.structs import replace

from hirsel.config.settings import NodeSettings
from hirsel.home.layout import Home
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.messages import Lend
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.node.probe import Probe
from hirsel.node.probe.health import Report
from hirsel.node.probe.numbering import arranged
from hirsel.node.reconciler import DeviceReconciler
from rigs.sysfs import V100

CARD = "0000:3b:00.0"
UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"
LEASE = DeviceAssignment(
    UUID, "", "vgpu", 1, profile="nvidia-357", bus="mdev", address=CARD, card_address=CARD
)
MAKING = ExternalLease(
    id=1,
    node="n",
    offering="",
    places=(Placement("n", 0, leases=(LEASE,)),),
    kind="other",
    holder="",
    made_at=0,
)
HELD, RETURNING = replace(MAKING, state="held", version=1), replace(MAKING, state="returning", version=2)


@pytest.fixture
def new_reconciler(sysfs, tmp_path, monkeypatch):
    sysfs.add_mdev_card(CARD, V100)
    monkeypatch.setenv("HIRSEL_SYSFS", str(sysfs.path))
    home = Home(tmp_path)
    home.device_journal = str(tmp_path / "devices.json")
    with contextlib.ExitStack() as probes:

        def make():
            probe = probes.enter_context(contextlib.closing(Probe(DeviceSettings(monitors=("mdev",)), "")))
            return DeviceReconciler(home, NodeSettings(libvirt="none"), probe)

        yield make


def break_the_probe(patch):
    patch.setattr(sys, "executable", "/bin/false")
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "hirsel.node.probe.child" in child.cmdline():
                child.kill()


async def stage_of(external, reconciler):
    reading, _ = await reconciler.round([Lend([external])])
    return reading.loans[0].stage


async def release(reconciler):
    while not any(card.healthy for card in (await reconciler.round())[0].survey.cards):
        await asyncio.sleep(0.1)
    assert await stage_of(replace(RETURNING, version=4), reconciler) == "returned"


def test_a_vgpu_is_still_its_leases_if_the_probe_fails_just_after_making_it(
    new_reconciler, sysfs, monkeypatch
):
    reconciler = new_reconciler()
    change = reconciler.probe.change

    async def story():
        await reconciler.round()
        with monkeypatch.context() as patch:

            async def change_and_break(*arguments):
                await change(*arguments)
                break_the_probe(patch)

            patch.setattr(reconciler.probe, "change", change_and_break)
            assert await stage_of(MAKING, reconciler) == "ready"
            await stage_of(HELD, reconciler)
            assert await stage_of(RETURNING, reconciler) != "returned"
        await release(reconciler)

    asyncio.run(story())
    assert sysfs.vgpus() == {}


def test_an_agent_that_has_yet_to_see_a_card_does_not_take_it_to_be_gone(new_reconciler, sysfs, monkeypatch):
    async def story():
        assert await stage_of(MAKING, new_reconciler()) == "ready"
        with monkeypatch.context() as patch:
            break_the_probe(patch)
            restarted = new_reconciler()
            assert await stage_of(RETURNING, restarted) != "returned"
        await release(restarted)

    asyncio.run(story())
    assert sysfs.vgpus() == {}


def test_a_release_that_the_journal_could_not_take_is_not_undone_later(new_reconciler, sysfs, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def story():
        reconciler = new_reconciler()
        for external in (MAKING, HELD):
            assert await stage_of(external, reconciler) == "ready"
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", no_room)
            returned = await stage_of(RETURNING, reconciler) == "returned"

        restarted = new_reconciler()
        await restarted.round()
        await (restarted.round([Lend([])]) if returned else release(restarted))

    asyncio.run(story())
    assert sysfs.vgpus() == {}


@pytest.mark.parametrize(("down", "healthy"), [("nvml", True), ("mdev", False)])
def test_a_card_for_guests_is_healthy_only_while_the_monitor_of_its_vgpus_is(down, healthy):
    card = Card(uuid="GPU-1", model="V100", memory_bytes=1, total_bytes=1, pci_address=CARD)
    cards = {"nvml": card, "mdev": replace(card, uuid="PCI-1", for_guests="mdev")}
    cards[down] = replace(cards[down], problem="its monitor is down")

    (merged,) = arranged([Report(monitor=m, card=c, monitor_down=m == down) for m, c in cards.items()])

    assert merged.card.healthy == healthy
