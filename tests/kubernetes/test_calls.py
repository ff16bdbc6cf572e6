"""The plugin's answers, with no kubelet. It serves while it waits for one."""

import grpc
import pytest

from hirsel.kubernetes import protocol
from hirsel.model.units import GIB, MIB
from rigs.kubernetes import descriptors
from rigs.nvml import FakeNvml
from rigs.pools import eventually, kill

MEMORY = "hirsel/gpu-memory"


def by_card(ids):
    cards = {}
    for id in ids:
        cards.setdefault(id.partition("-")[0], []).append(id)
    return list(cards.values())


@pytest.mark.parametrize(
    ("name", "ours"), [("deviceplugin", protocol.DEVICE_PLUGIN), ("podresources", protocol.POD_RESOURCES)]
)
def test_the_messages_are_the_kubelets_own(name, ours):
    file = descriptors()[name]
    theirs = {each.name: each for message in file.message_type for each in (message, *message.nested_type)}

    for message, fields in ours.items():
        for field_name, written in fields.items():
            (field,) = (each for each in theirs[message].field if each.name == field_name)
            kind = field.type_name.rpartition(".")[2] or field.Type.Name(field.type)[5:].lower()
            assert written == (field.number, [kind] if field.label == field.LABEL_REPEATED else kind)


def test_memory_is_preferred_on_the_fullest_card_and_refused_across_two(home, folder, new_plugin):
    plugin = new_plugin(
        home, folder, "--simulate", "t4:3", "--offer", "gpu-memory=3", "--memory-unit", "100MiB"
    )
    first, second, third = by_card(plugin.devices(MEMORY))
    assert len(first) == 149

    available = first + second[:30] + third[:12]

    assert set(plugin.prefer(MEMORY, available, 20)) < set(second)
    assert set(plugin.prefer(MEMORY, available, 12)) == set(third[:12])
    assert set(plugin.prefer(MEMORY, available, 5, first[-1:])) < set(first)
    variables, _ = plugin.allocate(MEMORY, second[:20])
    assert variables["HIRSEL_GPU_MEMORY"] == str(2000 * MIB)
    assert variables["NVIDIA_VISIBLE_DEVICES"] in {card["uuid"] for card in home.node()["gpus"]}
    with pytest.raises(
        grpc.RpcError, match=r"no one card that this pod can use has 35 units .* ask for 30 or fewer"
    ):
        plugin.allocate(MEMORY, plugin.prefer(MEMORY, second[:30] + third[:12], 35))


def test_a_pod_gets_the_memory_variables_of_a_job_with_the_same_share(home, folder, new_plugin):
    home.configure("[kubernetes]\ncdi = true\ntorch_cap = true\n[kubernetes.offer]\n4GB = 2\ngpu = 5\n")
    plugin = new_plugin(home, folder, "--simulate", "t4", "--offer", "share-4gb=2")
    ids = list(plugin.devices("hirsel/share-4gb"))

    variables, cdi = plugin.allocate("hirsel/share-4gb", ids[:1])

    jobs = dict(
        line.split("=", 1)
        for line in home.hirsel("run", "--gpu", "4GB", "env", "-0").stdout.split("\0")
        if line
    )
    torch = variables.pop("PYTORCH_CUDA_ALLOC_CONF")
    assert variables.pop("HIRSEL_ALLOCATION") and variables.items() <= jobs.items() and len(variables) == 7
    assert torch == f"per_process_memory_fraction:{jobs['XLA_PYTHON_CLIENT_MEM_FRACTION']}"
    assert cdi == [f"nvidia.com/gpu={jobs['NVIDIA_VISIBLE_DEVICES']}"]
    assert plugin.allocate("hirsel/share-4gb", ids)[0]["HIRSEL_GPU_MEMORY"] == str(8 * GIB)


def test_bad_ids_get_an_error_and_the_plugin_lives_on(home, new_home, folder, new_plugin):
    plugin = new_plugin(
        home, folder, "--simulate", "t4:2", "--offer", "gpu=2", "--resource", "gpu=nvidia.com/gpu"
    )
    ids = list(plugin.devices("nvidia.com/gpu"))

    for wrong, words in (([], "is empty"), (ids[:1] * 2, "is repeated"), (["x\n"], "is not an id")):
        for ask in (plugin.allocate, plugin.pre_start, lambda name, ids: plugin.prefer(name, ids, 1)):
            with pytest.raises(grpc.RpcError, match=words) as refusal:
                ask("nvidia.com/gpu", wrong)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(grpc.RpcError, match="cannot be chosen"):
        plugin.prefer("nvidia.com/gpu", ids, 3)

    given = plugin.allocate("nvidia.com/gpu", ids)[0]["NVIDIA_VISIBLE_DEVICES"]
    assert set(given.split(",")) == {card["uuid"] for card in home.node()["gpus"]}
    for each in (home, new_home()):
        assert "already runs" in each.refused("kube-plugin", "--plugin-dir", folder, "--offer", "gpu=1")
    assert "a pod may hold it" in home.refused("release", "L1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "nothing is offered"),
        (("--offer", "gpu"), "must be written like gpu=2"),
        (("--offer", "gpu=-1"), "the count of 'gpu'"),
        (("--offer", "1g.5gb+me=1"), "'hirsel/mig-1g.5gb+me' is not a legal resource name"),
        (("--offer", "gpu=1", "--resource", "gpu=kubernetes.io/gpu"), "is not a legal resource name"),
        (("--offer", "1g.5gb=1", "--offer", "mig-1g.5gb=2"), "would both be the resource"),
        (("--offer", "50%=1"), "'50%' is no offering"),
        (("--offer", "gpu=1", "--resource", "gpus=nvidia.com/gpu"), "'gpus', which is not offered"),
        (("--offer", "1g.6gb=1"), "did you mean 1g.5gb?"),
        (("--offer", "nvidia-357=1"), "only a guest can use"),
        (("--offer", "gpu-memory=8", "--memory-unit", "1MiB"), "--memory-unit 8MiB fits"),
    ],
)
def test_what_cannot_work_is_refused_at_start_with_nothing_leased(home, folder, words, message):
    home.hirsel("up", "--simulate", "h100-80gb:8,a100-40gb+mig,v100-32gb+vgpu")

    assert message in home.refused("kube-plugin", "--plugin-dir", folder, *words)
    assert home.json("leases") == []


def test_a_slot_that_a_job_holds_is_advertised_once_it_is_free(home, folder, new_plugin, gate):
    home.hirsel("up", "--simulate", "t4:2")
    home.until(home.submit("--gpu", "1", *gate.command), "running")
    plugin = new_plugin(home, folder, "--offer", "gpu=2")

    plugin.says("hirsel/gpu has 1 of 2, and waits for more")
    assert len(plugin.devices("hirsel/gpu")) == 1
    gate.open()
    eventually(lambda: len(plugin.devices("hirsel/gpu")) == 2)
    assert "is lent" in home.show(home.submit("--gpu", "1GB", "true"))["reason"]


def test_ids_outlast_the_pool_the_plugin_and_its_own_file(home, folder, new_plugin):
    home.configure("[kubernetes]\noffer = { 1g.5gb = 2, 3g.20gb = 1 }\n")
    plugin = new_plugin(home, folder, "--simulate", "a100-40gb+mig")
    before = plugin.devices("hirsel/mig-1g.5gb")
    replies = [plugin.allocate("hirsel/mig-1g.5gb", [id]) for id in before]
    controller = home.controller_pid()
    kill(controller)
    eventually(lambda: home.hirsel("status", status=None).returncode == 0)  # it started that pool
    plugin.process.terminate()
    assert plugin.process.wait() == 0 and not list(folder.iterdir())
    home.hirsel("down")
    next(home.path.glob("hosts/*/kubernetes.json")).unlink()

    plugin = new_plugin(home, folder, "--simulate", "a100-40gb+mig")

    assert plugin.devices("hirsel/mig-1g.5gb") == before and len(home.json("leases")) == 3
    assert [plugin.allocate("hirsel/mig-1g.5gb", [id]) for id in before] == replies


def test_a_joined_node_serves_and_minds_health_with_the_controller_down(
    new_home, folder, new_plugin, tmp_path
):
    card = FakeNvml(tmp_path).add_card()
    head, node = new_home(), new_home(env=card.nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    node.configure('[node]\nprobe_every = "0.2s"\nprobe_deadline = "2s"\n')
    head.hirsel("up", "--listen", "127.0.0.1:0", "--name", "head")
    node.hirsel("join", head.hirsel("invite").stdout.strip(), "--name", "worker")
    plugin = new_plugin(node, folder, "--offer", "gpu=1")
    eventually(lambda: plugin.devices("hirsel/gpu"))
    head.hirsel("down")
    plugin.kill()
    node.hirsel("down")

    plugin = new_plugin(node, folder, "--offer", "gpu=1")

    plugin.says("waiting for the kubelet")
    (id,) = plugin.devices("hirsel/gpu")
    assert plugin.allocate("hirsel/gpu", [id])[0]["NVIDIA_VISIBLE_DEVICES"] == card.uuid
    card.set(fault="lost")
    eventually(lambda: plugin.devices("hirsel/gpu") == {id: "Unhealthy"})
    with pytest.raises(grpc.RpcError, match="card 0 is unhealthy"):
        plugin.allocate("hirsel/gpu", [id])
