"""Hirsel removes what it made, and nothing else, whatever others do meanwhile."""

import errno
import json

import pytest

from rigs.pools import eventually, kill
from rigs.sysfs import V100

CARD = "0000:3b:00.0"
UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"
ATTACH = ("vm", "attach", "--offering", "nvidia-357", "alpha")


@pytest.fixture(autouse=True)
def alpha(libvirt):
    libvirt.define("alpha")


def reboot(home, sysfs):
    """With the pool down."""
    sysfs.reboot()
    (journal,) = home.path.glob("hosts/*/devices.json")
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"boot": "an earlier one"}))


def test_a_rollback_leaves_the_vgpu_that_won_the_race(sysfs, up):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    sysfs.stall_writes("before")

    with home.start(*ATTACH, "--uuid", UUID) as attaching:
        eventually(sysfs.stalled)
        sysfs.create(CARD, 357, UUID)
        sysfs.resume()
        assert "the UUID is taken" in attaching.stderr.read()

    assert sysfs.vgpus() == {UUID: 357} and home.json("leases") == []


@pytest.mark.parametrize("by", ["restore", "stranger"])
def test_after_a_reboot_a_function_is_freed_only_if_hirsel_filled_it(sysfs, up, by):
    sysfs.add_vendor_card(CARD, V100)
    home = up()
    home.hirsel(*ATTACH)
    home.hirsel("down")
    reboot(home, sysfs)
    home.hirsel("vm", "restore") if by == "restore" else sysfs.create(CARD, 357)
    home.hirsel("up")

    home.hirsel("vm", "restore", status=int(by == "stranger"))
    home.hirsel("vm", "detach", "alpha")

    assert len(sysfs.vgpus()) == (by == "stranger")


def test_a_vgpu_that_was_taken_over_and_made_again_is_removed(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    libvirt.define("old", home.json("lease", "--offering", "nvidia-357", "--uuid", UUID)["hostdev"])
    home.hirsel("release", "L1")
    assert "there is no such vGPU" in home.hirsel("vm", "list").stdout
    sysfs.create(CARD, 357, UUID)
    home.hirsel("vm", "attach", "old", "--offering", "nvidia-357", "--uuid", UUID)
    sysfs.reboot()
    eventually(sysfs.vgpus)

    home.hirsel("vm", "detach", "old")

    assert sysfs.vgpus() == {} and libvirt.hostdevs("old") == []


def test_a_card_is_not_offered_until_libvirt_has_said_who_holds_it(sysfs, libvirt, up):
    sysfs.add_vfio_card(CARD)
    libvirt.stop()
    home = up()

    assert "libvirt has not said" in home.refused("lease", "--offering", "passthrough")
    libvirt.resume()
    eventually(lambda: home.count("passthrough") == (0, 1))


def test_an_attach_that_cannot_mend_a_lease_says_so_and_keeps_it(sysfs, libvirt, up, tmp_path):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    first, second = home.json(*ATTACH, "--count", "2")["leases"][0]["gpus"]
    sysfs.fail_writes(errno.EIO)
    sysfs.reboot()
    assert "is held, but is not whole" in home.refused(*ATTACH, status=125)
    (tmp_path / "device.xml").write_text(first["hostdev"])
    libvirt.virsh("detach-device", "alpha", tmp_path / "device.xml", "--config")

    assert "is held, but is not whole" in home.refused(*ATTACH, status=125)

    assert libvirt.hostdevs("alpha") == [second["uuid"]] and home.json("leases")[0]["state"] == "held"


def test_a_lease_that_the_controller_never_heard_was_made_is_restored(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    controller = home.controller_pid()
    sysfs.stall_writes("after")
    with home.start(*ATTACH, "--uuid", UUID):
        eventually(sysfs.stalled)
        kill(controller)
    reboot(home, sysfs)

    home.hirsel("vm", "restore")

    assert sysfs.vgpus() == {UUID: 357}


def test_a_lease_follows_a_renamed_guest_and_a_token_serves_one_request(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    home.hirsel(*ATTACH)
    libvirt.virsh("domrename", "alpha", "beta")
    lease = ("lease", "--offering", "nvidia-357", "--token", "t", "--holder")
    home.hirsel(*lease, "one")

    assert "there is no guest 'alpha'" in home.refused("vm", "detach", "alpha")
    assert "was asked for differently" in home.refused(*lease, "another")
    assert [each["holder"] for each in home.json("leases")] == ["beta", "one"]


def test_a_vgpu_that_someone_has_open_is_released_once_it_is_closed(sysfs, up):
    sysfs.add_mdev_card(CARD, V100)
    home = up()
    home.hirsel("lease", "--offering", "nvidia-357", "--uuid", UUID)
    sysfs.set_busy(UUID)

    with home.start("release", "L1") as releasing:
        eventually(sysfs.stalled)
        assert [each["state"] for each in home.json("leases")] == ["releasing"]
        sysfs.set_busy(UUID, False)
        assert "lease L1 is released" in releasing.stderr.read()

    assert sysfs.vgpus() == {}
