"""Pods of a real cluster get their slices from the real plugin."""

import os
import random
import subprocess
from pathlib import Path

import pytest
import yaml

from hirsel.model.units import GIB
from rigs.kubernetes import PODS, ApiError
from rigs.needs import need_root
from rigs.pools import TAG, eventually

MEMORY = "hirsel/gpu-memory"
MANIFEST = Path(__file__).parents[2] / "deploy/daemonset.yaml"


def running(cluster):
    return {pod: each[-1] for pod, each in cluster.containers().items() if each[-1].running}


def pods_in(home):
    return {pod["name"]: pod for card in home.node()["gpus"] for pod in card["pods"]}


def test_twenty_pods_get_their_own_memory_or_wait_whatever_is_killed(cluster, home, new_plugin, gate):
    home.hirsel("up", "--simulate", "a100-80gb:2")
    plugin = new_plugin(home, cluster.plugin_dir, "--offer", "gpu-memory=1")
    eventually(lambda: cluster.allocatable() == {MEMORY: 79})
    job = home.until(home.submit("--gpu", "1", *gate.command), "running")
    (card,) = {each["uuid"] for each in home.node()["gpus"]} - {job["ranks"][0]["gpus"][0]["uuid"]}
    dice, asked = random.Random(7), {}

    def settled():
        """Every pod runs, or is too large for what is left."""
        statuses = [pod["status"] for pod in cluster.api("GET", PODS)["items"]]
        assert not [status.get("message") for status in statuses if status["phase"] == "Failed"]
        now = running(cluster)
        left = 79 - sum(asked[name] for name in now)
        return all(name in now or size > left for name, size in asked.items()) and now

    def twenty_more(batch):
        sizes = {f"{batch}-{at}": dice.choice([2, 3, 5, 8, 13, 21]) for at in range(20)}
        asked.update(sizes)
        cluster.create_pods({name: {MEMORY: size} for name, size in sizes.items()})
        now = eventually(settled)
        for name, container in now.items():
            assert container.env["NVIDIA_VISIBLE_DEVICES"] == card
            assert container.env["HIRSEL_GPU_MEMORY"] == str(asked[name] * GIB)
        assert sum(asked[name] for name in now) <= 79 and len(now) < len(asked)
        assert len({container.env["HIRSEL_ALLOCATION"] for container in now.values()}) == len(now)
        eventually(
            lambda: (
                {n: p["memory_bytes"] for n, p in pods_in(home).items()} == {n: asked[n] * GIB for n in now}
            )
        )
        doomed = [name for name in asked if name not in now] + list(now)[3:]
        for name in doomed:
            cluster.api("DELETE", f"{PODS}/{name}")
        for name in doomed:
            del asked[name]
        eventually(lambda: len(cluster.api("GET", PODS)["items"]) == len(asked))

    twenty_more("first")
    cluster.kill_kubelet()
    cluster.start_kubelet(awaiting=[MEMORY])
    # Until it has taken in its first pods, a kubelet still counts the ids of deleted ones as taken.
    cluster.create_pod("plain")
    cluster.until_running("plain")
    cluster.delete_pod("plain")
    twenty_more("second")
    plugin.kill()
    eventually(lambda: cluster.allocatable() == {MEMORY: 0})
    new_plugin(home, cluster.plugin_dir, "--offer", "gpu-memory=1")
    eventually(lambda: cluster.allocatable() == {MEMORY: 79})
    twenty_more("third")
    assert home.show(job["id"])["state"] == "running"


def test_it_waits_for_the_kubelet_and_serves_cards_shares_and_instances(
    cluster_without_kubelet, home, new_plugin
):
    cluster, offers = cluster_without_kubelet, ["--offer=10GB=1", "--offer=gpu=1", "--offer=3g.20gb=2"]
    plugin = new_plugin(home, cluster.plugin_dir, "--simulate", "t4:2,a100-40gb+mig", *offers)
    plugin.says("waiting for the kubelet")
    cluster.start_kubelet()
    resources = {"hirsel/gpu": 1, "hirsel/share-10gb": 1, "hirsel/mig-3g.20gb": 2}
    eventually(lambda: cluster.allocatable() == resources)

    cluster.create_pod("all", [{name: count} for name, count in resources.items()])

    given = [each.env["NVIDIA_VISIBLE_DEVICES"].split(",") for each in cluster.until_running("all")]
    first, second, cut = home.node()["gpus"]
    assert sorted(map(sorted, given)) == sorted(
        [[first["uuid"]], [second["uuid"]], sorted(x["uuid"] for x in cut["mig_instances"])]
    )
    eventually(lambda: "default/all" in home.hirsel("status").stdout)
    assert "is held by pod default/all" in home.refused("release", "L1")


def test_lowering_a_count_takes_back_only_unused_slots(cluster, home, new_plugin):
    plugin = new_plugin(home, cluster.plugin_dir, "--simulate", "t4:4", "--offer", "gpu=all")
    eventually(lambda: cluster.allocatable() == {"hirsel/gpu": 4})
    cluster.create_pods({name: {"hirsel/gpu": 1} for name in "ab"})
    held = {name: cluster.until_running(name)[0].env["NVIDIA_VISIBLE_DEVICES"] for name in "ab"}
    plugin.kill()

    new_plugin(home, cluster.plugin_dir, "--offer", "gpu=1")

    def leased():
        return {lease["gpus"][0]["uuid"] for lease in home.json("leases")}

    eventually(lambda: cluster.capacity() == {"hirsel/gpu": 2} and cluster.allocatable() == {"hirsel/gpu": 1})
    eventually(lambda: leased() == set(held.values()))
    cluster.delete_pod("a")
    eventually(lambda: leased() == {held["b"]})
    assert list(running(cluster)) == ["b"]


def test_a_slot_that_only_an_init_container_holds_is_not_taken_back(cluster, home, new_plugin):
    plugin = new_plugin(home, cluster.plugin_dir, "--simulate", "t4:2", "--offer", "gpu=2")
    plain = {"name": "main", "image": "none.invalid/image:1"}
    first = plain | {"name": "first", "resources": {"limits": {"hirsel/gpu": "1"}}}
    spec = {"initContainers": [first], "containers": [plain], "automountServiceAccountToken": False}
    cluster.api("POST", PODS, {"metadata": {"name": "a"}, "spec": spec | {"dnsPolicy": "Default"}})
    held = eventually(lambda: running(cluster))["a"].env["NVIDIA_VISIBLE_DEVICES"]
    plugin.kill()

    plugin = new_plugin(home, cluster.plugin_dir, "--offer", "gpu=0")

    plugin.says("back to the pool")
    assert [lease["gpus"][0]["uuid"] for lease in home.json("leases")] == [held]
    cluster.delete_pod("a")
    eventually(lambda: not home.json("leases"))


def test_a_sick_cards_ids_come_back_when_it_is_cleared(cluster, nvml, real, new_plugin):
    card, _ = nvml.add_card(), nvml.add_card()
    new_plugin(real, cluster.plugin_dir, "--offer", "gpu=2")
    eventually(lambda: cluster.allocatable() == {"hirsel/gpu": 2})

    card.raise_xid(48)

    eventually(lambda: cluster.allocatable() == {"hirsel/gpu": 1})
    real.hirsel("clear", card.uuid)
    eventually(lambda: cluster.allocatable() == {"hirsel/gpu": 2})


def test_a_pod_over_its_share_is_reported_and_its_memory_is_not_foreign(
    cluster, nvml, real, new_plugin, gate
):
    card = nvml.add_card()
    plugin = new_plugin(real, cluster.plugin_dir, "--offer", "10GB=2")
    cluster.create_pods({name: {"hirsel/share-10gb": 1} for name in ("modest", "greedy")})
    envs = [
        os.environ | {TAG: real.tag} | cluster.until_running(name)[0].env for name in ("modest", "greedy")
    ]
    modest, greedy = (subprocess.Popen(gate.command, env=env) for env in envs)

    card.set_processes({modest.pid: 2 * GIB, greedy.pid: 12 * GIB})

    plugin.says("pod default/greedy uses 12 GiB of GPU memory, and its share is 10 GiB")
    eventually(lambda: "pod default/greedy" in real.hirsel("doctor").stdout)
    shown = {name: (pod["used_bytes"], pod["over_share"]) for name, pod in pods_in(real).items()}
    assert shown == {"modest": (2 * GIB, False), "greedy": (12 * GIB, True)}
    assert real.node()["gpus"][0]["foreign_bytes"] == 0
    gate.open()
    modest.wait(), greedy.wait()


def test_no_container_starts_with_a_mig_uuid_that_a_reboot_has_changed(cluster, nvml, real, new_plugin):
    card, name = nvml.add_card().enable_mig("a100-40gb"), "hirsel/mig-7g.40gb"
    plugin = new_plugin(real, cluster.plugin_dir, "--offer", "7g.40gb=1")
    cluster.create_pod("old", {name: 1}, restart="Always")
    assert cluster.until_running("old")[0].env["NVIDIA_VISIBLE_DEVICES"] == card.layout()[0].uuid
    (id,) = plugin.devices(name)
    plugin.kill()
    real.hirsel("down")
    cluster.reboot()
    card.reboot()

    plugin = new_plugin(real, cluster.plugin_dir, "--offer", "7g.40gb=1")
    plugin.says("waiting for the kubelet")
    assert plugin.devices(name) == {id: "Unhealthy"}
    with pytest.raises(Exception, match="has a new UUID; delete the pod"):
        plugin.pre_start(name, [id])
    cluster.start_kubelet(awaiting=[name])

    eventually(lambda: cluster.pod("old")["status"]["phase"] == "Failed")
    assert len(cluster.containers()["old"]) == 1
    eventually(lambda: plugin.devices(name) == {id: "Healthy"} and cluster.allocatable() == {name: 1})
    cluster.create_pod("new", {name: 1})
    assert cluster.until_running("new")[0].env["NVIDIA_VISIBLE_DEVICES"] == card.layout()[0].uuid


def test_the_manifest_is_accepted_and_its_arguments_and_capabilities_suffice(cluster, nvml, real, new_plugin):
    need_root("to drop capabilities")
    path, text = (
        "/apis/apps/v1/namespaces/kube-system/daemonsets?fieldValidation=Strict",
        MANIFEST.read_text(),
    )
    with pytest.raises(ApiError, match="unknown field"):
        cluster.api("POST", path, text.replace("hostPID", "hostPid"), "application/yaml")
    stored = cluster.api("POST", path, text, "application/yaml")
    (container,) = stored["spec"]["template"]["spec"]["containers"]
    assert container["args"] == yaml.safe_load(
        MANIFEST.with_name("Containerfile").read_text().split("CMD")[1]
    )
    kept = "".join(f",+{each.lower()}" for each in container["securityContext"]["capabilities"]["add"])
    real.prefix = ("setpriv", "--no-new-privs", f"--bounding-set=-all{kept}")
    for each in (cluster.plugin_dir, cluster.plugin_dir / "kubelet.sock", cluster.pod_resources_socket):
        os.chmod(each, 0o777)  # on a real node they are root's own
    nvml.add_card(), nvml.add_card()
    command, *arguments = container["args"]
    assert command == "kube-plugin"

    new_plugin(real, cluster.plugin_dir, *arguments)

    cluster.create_pod("both", {"hirsel/gpu": 2})
    cluster.until_running("both")
    eventually(lambda: "both" in pods_in(real))
