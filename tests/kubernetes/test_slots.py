"""Which slots a resource has, and which of them new pods may get, as cards and the node change."""

import time
from pathlib import Path

import grpc
import pytest

from hirsel.kubernetes.allocation import check_usable
from hirsel.kubernetes.inventory import LAG, Inventory, Saved
from hirsel.kubernetes.resources import Resource
from hirsel.kubernetes.slots import Slice, Slot
from hirsel.model.errors import BadRequest, Conflict, NotFound
from rigs.cutting import CuttingPool
from rigs.pools import PYTHON, eventually

SHARE, GPU = "hirsel/share-10gb", "hirsel/gpu"


def leased(home, field):
    return sorted(lease["gpus"][0][field] for lease in home.json("leases"))


def test_a_size_is_met_by_shares_alone_where_they_suffice(home, folder, new_plugin):
    plugin = new_plugin(home, folder, "--simulate", "a100-80gb,a100-40gb+mig", "--offer", "10GB=4")

    assert len(plugin.devices(SHARE)) == 4 and leased(home, "kind") == ["share"] * 4


@pytest.mark.parametrize(
    ("cards", "wanted", "kinds"),
    [
        ("a100-80gb,a100-40gb+mig", 9, ["share"] * 7),
        ("t4,a100-40gb+mig", 1, ["share"]),
        ("t4,a100-40gb+mig", 3, ["mig"] * 2),
        ("t4:2,a100-40gb+mig", 3, ["share"] * 2),
    ],
)
def test_a_resource_takes_the_one_kind_that_gives_the_most_of_its_slots(cards, wanted, kinds):
    pool = CuttingPool(n1=cards)

    try:
        for _ in range(wanted):
            pool.borrow("10gb", kind="kubernetes", holder=SHARE, wanted=wanted)
    except Conflict as error:
        assert "since a pod cannot use both kinds" in str(error)

    assert [lease.leases[0].kind for lease in pool.core.state.loans.values()] == kinds


def test_instances_that_an_earlier_release_mixed_in_go_to_no_new_pod_and_return_when_idle():
    resource = Resource(SHARE, "10gb", 3)
    share, idle, held = slots = [
        Slot(
            lease=f"L{at}",
            resource=SHARE,
            key=resource.key,
            number=at,
            slices=(Slice(uuid=f"{kind}{at}", card_uuid=kind, kind=kind, memory_bytes=1),),
        )
        for at, kind in enumerate(["share", "mig", "mig"])
    ]

    inventory = Inventory([resource], Saved(slots=slots, given={held.name}))

    assert [name for name, healthy in inventory.listing(SHARE) if healthy] == [share.name]
    with pytest.raises(Conflict, match="cannot use together"):
        check_usable(inventory, [share, idle])
    check_usable(inventory, [held], replied=True)
    assert inventory.take_back(LAG) == [idle]


def test_no_new_pod_starts_on_a_drained_node_or_during_maintenance(cluster, home, new_plugin):
    plugin = new_plugin(home, cluster.plugin_dir, "--simulate", "t4:2", "--offer", "gpu=2")
    cluster.create_pod("old", {GPU: 1}, restart="Always")
    cluster.until_running("old")
    node = home.node()["name"]

    home.hirsel("node", "drain", node, "--reason", "new driver")

    eventually(lambda: cluster.allocatable() == {GPU: 0})
    plugin.says("is drained (new driver), so no new pod gets a slot")
    cluster.create_pod("new", {GPU: 1})
    eventually(lambda: "Insufficient hirsel/gpu" in str(cluster.pod("new")["status"]))
    for id in plugin.devices(GPU):
        plugin.pre_start(GPU, [id])
        with pytest.raises(grpc.RpcError, match="is drained"):
            plugin.allocate(GPU, [id])
    assert cluster.containers()["old"][-1].running and len(home.json("leases")) == 2
    home.hirsel("node", "resume", node)
    home.hirsel("node", "drain", node, "--at", "+1h")
    cluster.until_running("new")

    home.hirsel("node", "drain", node, "--at", "+3s")

    eventually(lambda: cluster.allocatable() == {GPU: 0})
    assert home.node()["maintenance"]["at"] <= time.time()
    home.hirsel("node", "drain", node, "--until", "+3s")
    eventually(lambda: cluster.allocatable() == {GPU: 2})


def test_a_drain_outlasts_the_plugin_while_the_controller_is_down(new_home, folder, new_plugin):
    head, node = new_home(), new_home()
    head.hirsel("up", "--listen", "127.0.0.1:0", "--name", "head")
    node.hirsel("join", head.hirsel("invite").stdout.strip(), "--name", "worker", "--simulate", "t4")
    plugin = new_plugin(node, folder, "--offer", "gpu=1")
    (id,) = eventually(lambda: plugin.devices(GPU))
    head.hirsel("node", "drain", "worker")
    eventually(lambda: plugin.devices(GPU) == {id: "Unhealthy"})
    head.hirsel("down")
    plugin.kill()

    plugin = new_plugin(node, folder, "--offer", "gpu=1")

    plugin.says("waiting for the kubelet")
    assert plugin.devices(GPU) == {id: "Unhealthy"}


def test_a_sick_cards_slots_are_replaced_as_they_fall_idle(cluster, nvml, real, new_plugin):
    cards = [nvml.add_card(), nvml.add_card()]
    new_plugin(real, cluster.plugin_dir, "--offer", "10GB=3")
    cluster.create_pod("old", {SHARE: 1})
    used = cluster.until_running("old")[0].env["NVIDIA_VISIBLE_DEVICES"]
    sick, sound = sorted(cards, key=lambda card: card.uuid != used)
    assert leased(real, "uuid") == [sick.uuid] * 3

    sick.raise_xid(48)

    eventually(lambda: leased(real, "uuid") == sorted([sick.uuid, sound.uuid, sound.uuid]))
    cluster.delete_pod("old")
    eventually(lambda: leased(real, "uuid") == [sound.uuid] * 3)
    eventually(lambda: cluster.allocatable() == cluster.capacity() == {SHARE: 3})


def test_slots_at_their_cap_are_replaced_and_by_the_other_kind_if_need_be(folder, nvml, real, new_plugin):
    plain, _ = nvml.add_card(), nvml.add_card().enable_mig("a100-40gb")
    real.hirsel("up")
    real.hirsel("offering", "add", "small", "--gpu", "9GB")
    plugin = new_plugin(real, folder, "--offer", "small=2")
    assert len(plugin.devices("hirsel/small")) == 2 and leased(real, "kind") == ["share"] * 2
    real.hirsel("offering", "add", "small", "--gpu", "9GB", "--cap", "2")

    plain.raise_xid(48)

    eventually(lambda: leased(real, "kind") == ["mig"] * 2)
    eventually(lambda: list(plugin.devices("hirsel/small").values()) == ["Healthy"] * 2)


def test_status_gives_each_profile_that_kubernetes_holds_its_own_line(home, folder, new_plugin):
    plugin = new_plugin(home, folder, "--simulate", "a100-40gb+mig", "--offer=1g.5gb=2", "--offer=3g.20gb=1")
    plugin.says("waiting for the kubelet")

    lines = [line for line in home.hirsel("status").stdout.splitlines() if "with no pod" in line]

    assert [line.partition(" holds ")[2].rpartition(",")[0] for line in lines] == [
        "19.6 GiB, 3g.20gb",
        "9.5 GiB, 1g.5gb",
    ]


def test_the_refusal_of_a_compute_instance_says_why():
    pool, why = CuttingPool(n1="a100-40gb+mig"), "makes no compute instances.* Ask for 3g.20gb"

    with pytest.raises(BadRequest, match=why):
        pool.submit(gpu="1c.3g.20gb")
    with pytest.raises(NotFound, match=why):
        pool.borrow("1c.3g.20gb")


def test_a_pod_starts_on_a_new_instance_in_cdi_mode(cluster, nvml, real, new_plugin, tmp_path):
    card, name = nvml.add_card().enable_mig("a100-40gb"), "hirsel/mig-3g.20gb"
    (tool := tmp_path / "bin/nvidia-ctk").parent.mkdir()
    tool.write_text(f"#!{PYTHON}\n" + (Path(__file__).parent / "programs/nvidia_ctk.py").read_text())
    tool.chmod(0o755)
    real.env["PATH"] = f"{tool.parent}:{real.env['PATH']}"
    real.configure(f"[kubernetes]\ncdi_dirs = {[str(each) for each in cluster.cdi_dirs]}\n")
    real.execute(tool, "cdi", "generate", f"--output={cluster.cdi_dirs[0]}/nvidia.yaml")
    new_plugin(real, cluster.plugin_dir, "--cdi", "--offer", "3g.20gb=2")

    cluster.create_pods({pod: {name: 1} for pod in "ab"})

    names = [each for pod in "ab" for each in cluster.until_running(pod)[0].cdi_devices]
    assert sorted(names) == sorted(f"hirsel/mig={cut.uuid}" for cut in card.layout())


def test_without_the_toolkit_an_instance_waits_until_a_file_lists_it(cluster, nvml, real, new_plugin):
    card, name = nvml.add_card().enable_mig("a100-40gb"), "hirsel/mig-7g.40gb"
    nvml.add_card()
    real.env["PATH"] = str(Path(PYTHON).parent)
    real.configure(f"[kubernetes]\ncdi_dirs = {[str(each) for each in cluster.cdi_dirs]}\n")
    plugin = new_plugin(real, cluster.plugin_dir, "--cdi", "--offer", "7g.40gb=1", "--offer", "gpu=1")
    plugin.says("on the node, run `nvidia-ctk cdi generate")
    eventually(lambda: cluster.allocatable() == {name: 0, GPU: 1})
    cluster.create_pods({"unlisted": {GPU: 1}, "waiting": {name: 1}})
    eventually(
        lambda: "unresolvable CDI devices nvidia.com/gpu=GPU-" in str(cluster.pod("unlisted")["status"])
    )

    uuid = card.layout()[0].uuid
    cluster.cdi_dirs[0].mkdir()
    (cluster.cdi_dirs[0] / "broken.yaml").write_text("devices: [")
    (cluster.cdi_dirs[0] / "nvidia.yaml").write_text(
        f"cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n"
        f"- name: {uuid}\n  containerEdits:\n    env: [A=b]\n"
    )

    assert cluster.until_running("waiting")[0].cdi_devices == [f"nvidia.com/gpu={uuid}"]
