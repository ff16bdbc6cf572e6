"""Guests of a real libvirtd get vGPUs from a stand-in sysfs."""

import errno
import json

import pytest

from rigs.nvml import FakeNvml
from rigs.pools import eventually, kill
from rigs.sysfs import V100

CARD = "0000:3b:00.0"
UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"
ATTACH = ("vm", "attach", "--offering", "nvidia-357")


def mdev(uuid):
    source = f"<source><address uuid='{uuid}'/></source>"
    return f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>"


@pytest.fixture(params=["mdev", "sriov", "vendor"])
def any_host(request, sysfs, up, tmp_path):
    """The same card under each of the three interfaces."""
    nvml = FakeNvml(tmp_path)
    types = [{"id": t.id, "name": t.name, "mib": t.mib, "most": t.most, "heads": 4} for t in V100]
    nvml.add_card(pci="00000000:3B:00.0", vgpu_types=types)
    getattr(sysfs, f"add_{request.param}_card")(CARD, V100)
    return up(env=nvml.env)


@pytest.fixture
def home(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    libvirt.define("alpha")
    return up()


def test_eight_guests_get_a_vgpu_and_the_ninth_is_refused(any_host, sysfs, libvirt):
    home, names = any_host, [f"guest{at}" for at in range(9)]
    for name in names:
        libvirt.define(name)
    assert home.count("nvidia-357") == (0, 8) and len(home.node()["gpus"]) == 1

    for name in names[:8]:
        home.hirsel(*ATTACH, name)

    assert sysfs.vgpus() == {libvirt.hostdevs(name)[0]: 357 for name in names[:8]}
    libvirt.validate(libvirt.xml("guest0"))
    assert "8 / 8" in home.hirsel("offerings", "nvidia-357").stdout and home.count("nvidia-356") == (0, 0)
    assert "nvidia-357 is full on kvm1: 8 / 8; held by guest 'guest0', guest 'guest1'" in home.refused(
        *ATTACH, "guest8"
    )
    assert libvirt.hostdevs("guest8") == []
    used = {each["user"]: each["gpus_now"] for each in home.json("usage")["users"] if each["gpu_hours"]}
    part = 4 * 2**30 / home.node()["gpus"][0]["memory_bytes"]
    assert used == {f"guest:{name}": pytest.approx(part, abs=0.001) for name in names[:8]}
    home.hirsel("vm", "detach", "guest3")
    assert len(sysfs.vgpus()) == 7 and libvirt.hostdevs("guest3") == [] and home.count("nvidia-357") == (7, 8)


def test_after_a_reboot_the_same_devices_come_back_with_no_pool_and_no_libvirt(any_host, sysfs, libvirt):
    libvirt.define("alpha")
    any_host.hirsel(*ATTACH, "alpha", "--count", "2")
    before = sysfs.vgpus()
    any_host.hirsel("down")
    libvirt.stop()
    sysfs.reboot()

    any_host.hirsel("vm", "restore")

    assert sysfs.vgpus() == before and len(before) == 2
    sysfs.reboot()
    (journal,) = any_host.path.glob("hosts/*/devices.json")
    entries = json.loads(journal.read_text())
    entries["loans"][0] |= {"state": "making", "version": 0}  # as if it had stopped before it heard more
    journal.write_text(json.dumps(entries))
    any_host.hirsel("up")
    assert sysfs.vgpus() == before and [each["state"] for each in any_host.json("leases")] == ["held"]


def test_a_late_release_never_touches_the_next_owners_device(any_host, sysfs, libvirt):
    first = any_host.json("lease", "--offering", "nvidia-360")
    libvirt.define("cloud", first["hostdev"])
    libvirt.validate(libvirt.xml("cloud"))
    assert libvirt.hostdevs("cloud") == list(sysfs.vgpus())
    libvirt.undefine("cloud")
    any_host.hirsel("release", first["id"])
    second = any_host.json("lease", "--offering", "nvidia-360", "--token", "t")

    any_host.hirsel("release", first["id"])

    assert len(sysfs.vgpus()) == 1 and any_host.json("leases") == [second]
    assert any_host.json("lease", "--offering", "nvidia-360", "--token", "t") == second
    assert "there is no lease L99" in any_host.refused("release", "L99")


def test_attach_and_detach_are_safe_to_repeat_and_a_guest_may_have_several(home, sysfs, libvirt):
    home.hirsel(*ATTACH, "alpha")
    assert "already has" in home.hirsel(*ATTACH, "alpha").stderr and len(sysfs.vgpus()) == 1
    for _ in range(2):
        home.hirsel(*ATTACH, "alpha", "--uuid", UUID.upper())
    home.hirsel(*ATTACH, "alpha", "--count", "3")

    listed = [each["device"] for each in home.json("vm", "list")[0]["gpus"]]

    assert sorted(listed) == sorted(libvirt.hostdevs("alpha")) == sorted(sysfs.vgpus()) and len(listed) == 3
    home.hirsel("vm", "detach", "alpha", "--uuid", UUID)
    assert sorted(sysfs.vgpus()) == sorted(set(listed) - {UUID})
    for _ in range(2):
        home.hirsel("vm", "detach", "alpha")
    assert (sysfs.vgpus(), libvirt.hostdevs("alpha"), home.json("leases")) == ({}, [], [])


def test_a_name_stays_text(home, libvirt):
    name = """--a <b> & "c" 'd'; destroy é"""
    libvirt.define(name)

    home.hirsel(*ATTACH, "--", name)

    assert [guest["name"] for guest in home.json("vm", "list")] == [name] and libvirt.hostdevs(name)


def test_a_running_guest_is_told_to_need_a_restart(home, libvirt):
    libvirt.start("alpha")

    assert "needs a restart" in home.hirsel(*ATTACH, "alpha").stderr
    assert "needs a restart" in home.hirsel("vm", "list").stdout


def test_deleting_a_guest_frees_its_lease_but_an_outage_of_libvirt_does_not(up, sysfs, libvirt):
    sysfs.add_mdev_card(CARD, V100)
    libvirt.define("alpha")
    home = up('guest_grace = "1s"')
    home.hirsel(*ATTACH, "alpha")
    libvirt.stop()
    eventually(lambda: "Guests need libvirt" in home.hirsel("doctor").stdout)
    assert "cannot look for guest 'alpha'" in home.refused(*ATTACH, "alpha", status=125)
    libvirt.resume()
    assert home.json("vm", "list")[0]["gpus"][0]["lease"] == "L1" and len(sysfs.vgpus()) == 1

    libvirt.undefine("alpha")

    eventually(lambda: not home.json("leases"))
    assert sysfs.vgpus() == {}
    (line,) = (line for line in home.log().splitlines() if "releasing lease L1" in line)
    assert line.endswith("guest 'alpha' has been gone for 1s")


def test_a_clone_is_reported_and_its_detach_leaves_the_owner_alone(home, sysfs, libvirt):
    home.hirsel(*ATTACH, "alpha")
    libvirt.clone("alpha", "copy")

    assert "it belongs to guest 'alpha'" in home.hirsel("vm", "list").stdout
    assert "it belongs to guest 'alpha'" in home.hirsel("doctor").stdout
    home.hirsel("vm", "detach", "copy")
    assert libvirt.hostdevs("copy") == [] and libvirt.hostdevs("alpha") == list(sysfs.vgpus()) != []


def test_a_device_that_was_taken_out_by_hand_is_put_back(home, libvirt, tmp_path):
    home.hirsel(*ATTACH, "alpha", "--uuid", UUID)
    (tmp_path / "device.xml").write_text(mdev(UUID))
    libvirt.virsh("detach-device", "alpha", tmp_path / "device.xml", "--config")

    assert "no longer in the guest's definition" in home.hirsel("vm", "list").stdout
    home.hirsel(*ATTACH, "alpha")
    assert libvirt.hostdevs("alpha") == [UUID]


def test_what_other_guests_hold_counts_and_listed_vgpus_are_used_but_kept(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    spare, taken = (sysfs.create(CARD, 357) for _ in range(2))
    libvirt.define("old", mdev(taken))
    libvirt.define("alpha")
    sysfs.deny_writes()
    home = up(f'vgpus = ["{taken}", "{spare}"]')
    assert home.count("nvidia-357") == (1, 2)

    home.hirsel(*ATTACH, "alpha")

    assert libvirt.hostdevs("alpha") == [spare]
    refusal = home.refused("lease", "--offering", "nvidia-357")
    assert "held by guest 'alpha', guest 'old'" in refusal and "needs root" in refusal
    sysfs.deny_writes(False)
    home.hirsel("vm", "detach", "alpha")
    assert sysfs.vgpus() == {spare: 357, taken: 357} and home.count("nvidia-357") == (1, 8)


def test_a_card_that_is_bound_to_vfio_goes_whole_to_one_guest(sysfs, libvirt, up):
    sysfs.add_vfio_card(CARD)
    sysfs.add_vfio_card("0000:5e:00.0", pci_class=0x020000)
    libvirt.define("alpha"), libvirt.define("beta")
    home = up()

    home.hirsel("vm", "attach", "alpha", "--offering", "passthrough")

    assert libvirt.hostdevs("alpha") == [CARD] and home.count("passthrough") == (1, 1)
    libvirt.validate(libvirt.xml("alpha"))
    assert "held by guest 'alpha'" in home.refused("vm", "attach", "beta", "--offering", "gpu")
    assert "no GPU outside guests' use" in home.refused("run", "--gpu", "1", "true")


def test_bad_input_changes_nothing(home, sysfs, libvirt):
    theirs = sysfs.create(CARD, 357)
    libvirt.define("old", mdev(UUID))

    assert "did you mean alpha?" in home.refused(*ATTACH, "alpah")
    assert "nvidia-357" in home.refused("vm", "attach", "alpha", "--offering", "nvida-357")
    assert "is not a UUID" in home.refused(*ATTACH, "alpha", "--uuid", "../remove")
    assert "is taken by guest 'old'" in home.refused(*ATTACH, "alpha", "--uuid", UUID)
    assert "is taken by a vGPU of nvidia-357" in home.refused(*ATTACH, "alpha", "--uuid", theirs)
    assert "too little room for 8" in home.refused(*ATTACH, "alpha", "--count", "8")
    assert (list(sysfs.vgpus()), libvirt.hostdevs("alpha"), home.json("leases")) == ([theirs], [], [])


def test_a_write_that_fails_changes_nothing(home, sysfs, libvirt):
    sysfs.fail_writes(errno.EIO)
    assert "/create failed: Input/output error" in home.refused(*ATTACH, "alpha", status=125)
    assert (sysfs.vgpus(), libvirt.hostdevs("alpha"), home.json("leases")) == ({}, [], [])

    sysfs.fail_writes(errno.EIO, after=1)  # which also keeps the first from being removed
    assert "is still being undone" in home.refused(*ATTACH, "alpha", "--count", "2", status=125)
    sysfs.fail_writes(None)
    eventually(lambda: not home.json("leases"))
    assert (sysfs.vgpus(), libvirt.hostdevs("alpha")) == ({}, [])

    home.hirsel(*ATTACH, "alpha", "--uuid", UUID)
    sysfs.fail_writes(errno.EIO)
    assert "stays as it was: cannot remove the vGPU" in home.refused("vm", "detach", "alpha", status=125)
    assert libvirt.hostdevs("alpha") == [UUID] and [x["state"] for x in home.json("leases")] == ["held"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_pool_that_is_killed_half_way_finishes_the_work_when_it_returns(home, sysfs, libvirt, when):
    for words, count in ((ATTACH, 1), (("vm", "detach"), 0)):
        controller = home.controller_pid()
        sysfs.stall_writes(when)
        with home.start(*words, "alpha"):
            eventually(sysfs.stalled)
            kill(controller)
        eventually(lambda: not sysfs.stalled())

        home.hirsel("up")

        eventually(lambda count=count: [each["state"] for each in home.json("leases")] == ["held"] * count)
        assert libvirt.hostdevs("alpha") == list(sysfs.vgpus()) and len(sysfs.vgpus()) == count


def test_a_joined_node_serves_its_own_guests_and_restores_them_with_the_controller_down(
    new_home, sysfs, libvirt
):
    sysfs.add_sriov_card(CARD, V100)
    libvirt.define("alpha")
    head, node = new_home(), new_home(env=sysfs.env | libvirt.env)
    head.hirsel(
        "up",
        "--listen",
        "127.0.0.1:0",
        "--name",
        "head",
        "--simulate",
        "v100-32gb+vgpu",
        env=libvirt.env | {"LIBVIRT_DEFAULT_URI": "test:///default"},
    )
    node.hirsel("join", head.hirsel("invite").stdout.strip(), "--name", "kvm2")

    assert head.json(*ATTACH, "alpha")["node"] == "kvm2"

    before = sysfs.vgpus()
    assert head.json("offerings", "nvidia-357")[0]["nodes"] == [
        {"name": "head", "used": 0, "max": 8},
        {"name": "kvm2", "used": 1, "max": 8},
    ]
    head.hirsel("down")
    sysfs.reboot()
    eventually(lambda: sysfs.vgpus() == before)
    sysfs.reboot()
    assert "of guest 'alpha', is in place" in node.hirsel("vm", "restore").stderr  # asks the running agent
    assert sysfs.vgpus() == before
