"""`vm attach` takes nothing out of a definition that may be there on purpose, and work."""

import pytest
from msgspec.structs import replace

from hirsel.guests.host_devices import on_this_host
from hirsel.model.guests import Guest
from hirsel.model.jobs.spec import GpuRequest
from hirsel.scheduling.leases.guest_conflicts import obstacles, replaced_in
from rigs.cutting import CuttingPool

UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"


def verdict(node, guest, gpu):
    return [each.device for each in replaced_in(node, guest, gpu)], list(obstacles(node, guest, gpu, None))


@pytest.mark.parametrize(
    ("owners", "asked", "taken_out"),
    [
        ([(UUID,)], GpuRequest(vgpu="nvidia-357"), True),
        ([(UUID,)], GpuRequest(vgpu="nvidia-358"), False),
        ([(UUID,)], GpuRequest(passthrough=True), False),
        ([()], GpuRequest(vgpu="nvidia-357"), False),
        ([], GpuRequest(vgpu="nvidia-357"), False),
    ],
    ids=["clone", "other-type", "other-kind", "moved-by-hand", "owner-undefined"],
)
def test_another_guests_device_goes_only_for_its_like_and_while_that_guest_has_it(owners, asked, taken_out):
    pool = CuttingPool(n1="v100-32gb+vgpu")
    pool.borrow("nvidia-357", kind="guest", holder="alpha", guest="a", uuid=UUID)
    (node,) = pool.core.state.nodes.values()
    guest = Guest(uuid="b", name="beta", defined=(UUID,), absent=())
    node.guests = (guest, *(Guest(uuid="a", name="alpha", defined=each) for each in owners))

    devices, reasons = verdict(node, guest, asked)

    assert devices == [UUID] * taken_out
    assert ["`hirsel release L1`" in each for each in reasons] == [True] * (not taken_out)


@pytest.mark.parametrize(
    ("file", "mode", "taken_out"),
    [
        (f"mdevctl.d/0000:3b:00.0/{UUID}", 0o644, False),
        ("mdevctl.d/0000:3b:00.0/another", 0o644, True),
        ("libvirt/hooks/qemu", 0o755, False),
        ("libvirt/hooks/qemu.d/vgpu", 0o755, False),
        ("libvirt/hooks/qemu", 0o644, True),
    ],
)
def test_a_missing_vgpu_stays_where_something_may_make_it(tmp_path, file, mode, taken_out):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch(mode)
    (node,) = CuttingPool(n1="v100-32gb+vgpu").core.state.nodes.values()
    (guest,) = on_this_host([Guest(uuid="b", name="beta", defined=(UUID,))], str(tmp_path))
    gpu = GpuRequest(vgpu="nvidia-357")

    devices, reasons = verdict(node, guest, gpu)

    assert devices == [UUID] * taken_out
    assert [f"detach b --uuid {UUID}" in each for each in reasons] == [True] * (not taken_out)
    assert list(obstacles(node, guest, gpu, UUID)) == []
    assert replaced_in(node, replace(guest, absent=None), gpu) == []
