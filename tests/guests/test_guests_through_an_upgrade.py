"""A node of the latest release serves guests under this controller, and is then upgraded."""

import pytest

from rigs.installs import Install
from rigs.pools import eventually
from rigs.sysfs import V100


@pytest.mark.timeout(300)
def test_an_older_node_refuses_what_it_would_get_wrong_and_its_journal_is_read_whole(
    sysfs, libvirt, tmp_path, new_home, released_wheel, built_wheel
):
    sysfs.add_vendor_card("0000:3b:00.0", V100)
    sysfs.add_mdev_card("0000:5e:00.0", V100)
    theirs = sysfs.create("0000:5e:00.0", 357)
    source = f"<source><address uuid='{theirs}'/></source>"
    libvirt.define("outside", f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>")
    libvirt.define("alpha")
    install = Install(tmp_path / "venv", released_wheel)
    head, node = new_home("head"), install.home(new_home, "kvm1")
    node.env |= sysfs.env | libvirt.env
    node.configure('[node]\ncards = ["0"]\n')
    head.hirsel("up", "--listen", "127.0.0.1:0", "--name", "head")
    node.hirsel("join", head.hirsel("invite").stdout.strip(), "--name", "kvm1")
    attach = ("vm", "attach", "--offering", "nvidia-357")
    first, second = head.json(*attach, "alpha", "--count", "2")["leases"][0]["gpus"]
    detach = ("vm", "detach", "alpha", "--uuid", first["uuid"])

    assert "node kvm1 runs an earlier release" in head.refused(*detach)
    assert "node kvm1 runs an earlier release" in head.refused(*attach, "outside")
    assert (len(sysfs.vgpus()), libvirt.hostdevs("outside")) == (3, [theirs])

    install.upgrade(built_wheel)
    node.hirsel("down", "--keep-jobs")
    node.hirsel("up")
    eventually(lambda: head.hirsel(*detach, status=None).returncode == 0)

    assert libvirt.hostdevs("alpha") == [second["pci_address"]]
    assert sysfs.vgpus().keys() == {theirs, second["pci_address"]}
    head.hirsel("vm", "detach", "alpha")
    assert sysfs.vgpus().keys() == {theirs}
