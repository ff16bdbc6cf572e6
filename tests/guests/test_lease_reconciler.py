"""A guest that runs with its vGPU, which no guest can do on a stand-in sysfs, is reported by hand here."""

import asyncio

from msgspec.structs import replace

from hirsel.config.settings import NodeSettings
from hirsel.guests.libvirt import Libvirt
from hirsel.home.layout import Home
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.messages import Lend
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.node.probe import Probe
from hirsel.node.reconciler import DeviceReconciler

UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"


def test_a_running_guest_keeps_its_vgpu_until_it_is_shut_down(libvirt, tmp_path, monkeypatch):
    guest, home, live = libvirt.define("alpha"), Home(tmp_path), []
    home.device_journal = str(tmp_path / "devices.json")
    listed = Libvirt.guests
    monkeypatch.setattr(
        Libvirt, "guests", lambda self: tuple(replace(x, live=tuple(live)) for x in listed(self))
    )
    probe = Probe(
        DeviceSettings(monitors=("simulated",), options={"simulated": {"cards": "v100-32gb+vgpu"}}), ""
    )
    reconciler = DeviceReconciler(home, NodeSettings(libvirt=libvirt.uri), probe)

    async def after(*externals):
        reading, _ = await reconciler.round([Lend(list(externals))])
        return [each.stage for each in reading.loans], reading.survey.cards[0]

    async def story():
        _, card = await after()
        place = Placement(
            "n", 0, leases=(DeviceAssignment(UUID, card.uuid, "vgpu", 1, profile="nvidia-357", bus="mdev"),)
        )
        external = ExternalLease(
            id=1, node="n", offering="", places=(place,), kind="guest", holder="", made_at=0, guest=guest
        )
        assert (await after(external))[0] == ["ready"]
        live.append(UUID)
        external = replace(external, state="returning", version=2)
        stages, card = await after(external)
        assert (stages, len(card.vgpus), libvirt.hostdevs("alpha")) == (["waiting"], 1, [])
        live.clear()
        stages, card = await after(external)
        assert (stages, card.vgpus) == (["returned"], ())

    try:
        asyncio.run(story())
    finally:
        probe.close()
