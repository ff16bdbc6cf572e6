"""The latest release's plugin is upgraded while a pod holds one of its slots."""

import pytest

from rigs.installs import Install
from rigs.pools import eventually

SHARE = "hirsel/share-10gb"


@pytest.mark.timeout(300)
def test_pods_keep_their_slots_where_a_resource_held_both_kinds(
    cluster, tmp_path, new_home, new_plugin, released_wheel, built_wheel
):
    install = Install(tmp_path / "venv", released_wheel)
    home = install.home(new_home, "a")
    home.hirsel("up", "--simulate", "a100-80gb,a100-40gb+mig")
    plugin = new_plugin(home, cluster.plugin_dir, "--offer", "10GB=4")
    cluster.create_pods({pod: {SHARE: 1} for pod in "abcd"}, restart="Always")
    devices = {pod: cluster.until_running(pod)[0].env["NVIDIA_VISIBLE_DEVICES"] for pod in "abcd"}
    idle, held = (pod for pod, device in devices.items() if device.startswith("MIG-"))
    cluster.delete_pod(idle)
    before = {lease["id"] for lease in home.json("leases") if lease["gpus"][0]["uuid"] != devices[idle]}

    def kinds():
        return sorted(lease["gpus"][0]["kind"] for lease in home.json("leases"))

    plugin.kill()
    install.upgrade(built_wheel)
    home.hirsel("down", "--keep-jobs")
    eventually(lambda: cluster.allocatable() == {SHARE: 0})  # or the next pod could precede the plugin
    new_plugin(home, cluster.plugin_dir, "--offer", "10GB=4")

    cluster.create_pod("new", {SHARE: 1})
    assert cluster.until_running("new")[0].env["NVIDIA_VISIBLE_DEVICES"].startswith("GPU-")
    eventually(lambda: kinds() == ["mig"] + ["share"] * 4)
    assert before <= {lease["id"] for lease in home.json("leases")}
    cluster.exit_containers(held, 1)
    eventually(lambda: len(each := cluster.containers()[held]) == 2 and each[-1].running)
    assert cluster.containers()[held][-1].env["NVIDIA_VISIBLE_DEVICES"] == devices[held]
    assert all(cluster.containers()[pod][0].running for pod in devices.keys() - {idle, held})
    cluster.delete_pod(held)
    eventually(lambda: kinds() == ["share"] * 4)
