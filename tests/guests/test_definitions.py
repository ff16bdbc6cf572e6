"""Guests that come with devices of their own: clones, moved guests, and those that were set up by hand."""

import pytest

from rigs.nvml import FakeNvml
from rigs.pools import eventually
from rigs.sysfs import V100

CARD, OTHER = "0000:3b:00.0", "0000:5e:00.0"
UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"
ATTACH = ("vm", "attach", "--offering", "nvidia-357")


def mdev(uuid):
    source = f"<source><address uuid='{uuid}'/></source>"
    return f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>"


def pci(address):
    bus, slot, function = address.replace(".", ":").split(":")[1:]
    source = f"<source><address bus='0x{bus}' slot='0x{slot}' function='0x{function}'/></source>"
    return f"<hostdev mode='subsystem' type='pci'>{source}</hostdev>"


@pytest.fixture(params=["mdev", "vendor"])
def host(request, sysfs, libvirt, up, tmp_path):
    """A pool with the guest alpha, and a definition's XML for a vGPU that does not exist."""
    nvml = FakeNvml(tmp_path)
    types = [{"id": t.id, "name": t.name, "mib": t.mib, "most": t.most, "heads": 4} for t in V100]
    nvml.add_card(pci="00000000:3B:00.0", vgpu_types=types)
    functions = getattr(sysfs, f"add_{request.param}_card")(CARD, V100)
    libvirt.define("alpha")
    return up(env=nvml.env), pci(functions[0]) if functions else mdev(UUID)


def test_a_clone_and_a_moved_guest_are_left_with_only_a_vgpu_of_their_own(host, sysfs, libvirt):
    home, dead = host
    libvirt.define("moved", dead)
    home.hirsel(*ATTACH, "alpha")
    libvirt.clone("alpha", "copy")
    before = {name: libvirt.hostdevs(name) for name in ("alpha", "copy", "moved")}
    assert "too little room" in home.refused(*ATTACH, "copy", "--count", "8")
    assert libvirt.hostdevs("copy") == before["copy"]

    said = {name: home.hirsel(*ATTACH, name).stderr for name in ("copy", "moved")}

    after = {name: libvirt.hostdevs(name) for name in before}
    assert sorted(after.values()) == [[device] for device in sorted(sysfs.vgpus())]
    assert after["alpha"] == before["alpha"]
    assert all(f"took {before[name][0]}" in text for name, text in said.items())


def test_what_only_the_administrator_can_settle_is_named_and_nothing_changes(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    sysfs.add_mdev_card(OTHER, V100)
    ours, elsewhere = sysfs.create(CARD, 357), sysfs.create(OTHER, 357)
    libvirt.define("old", mdev(ours))
    copy, moved = libvirt.clone("old", "copy"), libvirt.define("moved", pci("0000:af:00.0"))
    libvirt.define("outside", mdev(elsewhere))
    home = up('cards = ["0"]')

    refusal = home.refused(*ATTACH, "moved")
    assert "kvm1 has no device 0000:af:00.0" in refusal and f"`virsh edit {moved}`" in refusal
    refusal = home.refused(*ATTACH, "copy")
    assert "is also in guest 'old'" in refusal and home.json("leases") == []

    assert f"`hirsel vm detach {copy} --uuid {ours}`" in refusal
    home.hirsel("vm", "detach", copy, "--uuid", ours)
    home.hirsel(*ATTACH, "copy")
    assert libvirt.hostdevs("old") == [ours] and set(libvirt.hostdevs("copy")) == sysfs.vgpus().keys() - {
        ours,
        elsewhere,
    }
    home.hirsel(*ATTACH, "outside")
    assert elsewhere in libvirt.hostdevs("outside")  # it exists, though on a card that is not the pool's


def test_a_device_that_was_given_by_hand_counts(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    sysfs.add_vfio_card(OTHER)
    theirs = sysfs.create(CARD, 357)
    libvirt.define("old", mdev(theirs) + pci(OTHER))
    home = up()

    assert f"already has {theirs}" in home.hirsel(*ATTACH, "old").stderr
    answer = home.json("vm", "attach", "old", "--offering", "passthrough")

    assert (answer["changed"], answer["unleased"]) == (False, [OTHER])
    assert (libvirt.hostdevs("old"), home.json("leases")) == ([theirs, OTHER], [])
    home.hirsel(*ATTACH, "old", "--count", "2")
    assert len(sysfs.vgpus()) == 2


def test_one_vgpu_of_a_lease_is_detached_alone(host, sysfs, libvirt):
    home, _ = host
    home.hirsel("offering", "add", "pair", "--vgpu", "nvidia-357", "--count", "2")
    home.hirsel(*ATTACH, "alpha", "--count", "2")
    home.hirsel("vm", "attach", "alpha", "--offering", "pair")

    for lease in home.json("leases"):
        home.hirsel("vm", "detach", "alpha", "--uuid", lease["gpus"][0]["uuid"])

    left = home.json("leases")
    assert [(each["id"], each["state"], len(each["gpus"])) for each in left] == [
        ("L1", "held", 1),
        ("L2", "held", 1),
    ]
    devices = [gpu["pci_address"] or gpu["uuid"] for each in left for gpu in each["gpus"]]
    assert sorted(devices) == sorted(libvirt.hostdevs("alpha")) == sorted(sysfs.vgpus())
    assert home.count("nvidia-357") == (2, 8)
    home.hirsel("vm", "detach", "alpha")
    assert sysfs.vgpus() == {}


def test_a_guest_that_is_redefined_keeps_its_vgpu_even_under_a_new_uuid(sysfs, libvirt, up, tmp_path):
    sysfs.add_mdev_card(CARD, V100)
    libvirt.define("alpha")
    home = up()
    home.hirsel(*ATTACH, "alpha", "--uuid", UUID)
    (tmp_path / "alpha.xml").write_text(libvirt.xml("alpha"))

    libvirt.undefine("alpha")
    for _ in range(3):
        home.hirsel("vm", "list")  # each has the node look at its guests

    assert list(sysfs.vgpus()) == [UUID] and "unless it is back within 10m" in home.hirsel("leases").stdout
    libvirt.virsh("define", tmp_path / "alpha.xml")
    assert home.json(*ATTACH, "alpha")["changed"] is False
    libvirt.undefine("alpha")
    again = libvirt.define("alpha", mdev(UUID))
    eventually(lambda: [(x["guest_uuid"], x["problem"]) for x in home.json("leases")] == [(again, None)])
    home.hirsel("vm", "detach", "alpha")
    assert (sysfs.vgpus(), libvirt.hostdevs("alpha")) == ({}, [])


def test_a_type_is_asked_for_by_its_name(sysfs, libvirt, up):
    sysfs.add_mdev_card(CARD, V100)
    libvirt.define("alpha")
    home = up('[offerings.desk]\nvgpu = "GRID V100D-4Q"')

    assert (
        home.json("vm", "attach", "alpha", "--offering", "V100D-4Q")["leases"][0]["offering"] == "nvidia-357"
    )

    assert home.json(*ATTACH, "alpha")["changed"] is False
    home.hirsel("lease", "--offering", "grid v100d-4q")
    home.hirsel("lease", "--offering", "desk")
    assert [(x["name"], x["used"]) for x in home.json("offerings", "V100D-4Q")] == [("nvidia-357", 3)]
    assert home.json("offering", "add", "big", "--vgpu", "V100D-8Q")["vgpu"]["type"] == "nvidia-358"
    assert "v100d-4q" in home.refused("lease", "--offering", "V100-4Q")
    home.hirsel("vm", "detach", "alpha", "--offering", "V100D-4Q")
    assert libvirt.hostdevs("alpha") == []
